// Linear layers, with RMSNorm fused before them and SwiGLU or a residual add after.
#pragma once

#include "tile.h"

namespace baton {
namespace {

// One row of the input, normalised if the layer asks for that.
struct Input {
  const float* values;
  const float* norm;
  float scale;

  BATON_INLINE Input(const Linear& op, int row)
      : values(op.in + size_t(row) * op.weights.depth),
        norm(op.norm),
        scale(norm ? inverse_rms(values, op.weights.depth, op.epsilon) : 1.0f) {}

  BATON_INLINE Vec at(int k) const {
    return norm ? load(values + k) * scale * load(norm + k) : load(values + k);
  }
};

size_t tile_bytes(int depth) { return sizeof(Element) * kTileRows * depth; }

void prepare(const Linear& op, int row) {
  const Input input(op, row);
  const int depth = op.weights.depth;
  Element* to = static_cast<Element*>(op.operand) + tiled(row, 0, depth);
  for (int k = 0; k < depth; k += kBlock, to += kBlock * kTileRows)
    for (int i = 0; i < kBlock; i += kLanes) put(to + i, round_bf16(input.at(k + i)));
}

BATON_INLINE void finish(const Linear& op, float* sums, int row, int panel) {
  if (op.bias)
    for (int i = 0; i < kPanel; i += kLanes)
      store(sums + i, load(sums + i) + load(op.bias + panel * kPanel + i));
  float* out = op.out + size_t(row) * op.out_width;
  if (op.ending == Ending::kSwiglu) {
    for (int i = 0; i < kBlock; i += kLanes) {
      const Vec gate = load(sums + i), up = load(sums + kBlock + i);
      store(out + panel * kBlock + i, gate / (1.0f + exp2(gate * -kLog2e)) * up);
    }
    return;
  }
  out += panel * kPanel;
  const int columns = smaller(kPanel, op.out_width - panel * kPanel);
  for (int i = 0; i < columns; i += kLanes)
    store(out + i, op.ending == Ending::kAdd ? load(out + i) + load(sums + i) : load(sums + i));
}

// Takes the rows past one panel, a tile at a time.
template <int kRows, class Product>
BATON_INLINE void each_tile(const Linear& op, int row, int rows, int panel,
                            const Product& product) {
  const size_t words = plane_words(op.weights), stride = plane_stride(op.weights);
  const Word* weights = op.weights.data + panel * words * kPanel;
  const Right right{&weights, 1, op.weights.depth, stride, kPanel};

  // One pass over the panel streams it. With more, the next panel arrives in the meantime.
  const auto passes_for = [](int count) { return count == 0 ? 0 : is_wide(count) ? 1 : 2; };
  const size_t passes = rows / kRows * passes_for(kRows) + passes_for(rows % kRows);
  constexpr size_t kStreamWords = 192;
  Ahead ahead{weights + (passes == 1 ? kStreamWords : words * kPanel), stride,
              (kPanel + passes - 1) / passes};

  for (const int end = row + rows; row < end; row += kRows) {
    alignas(64) float sums[kRows][kPanel];
    const int count = smaller(kRows, end - row);
    product(row, count, right, sums[0], ahead);
    for (int r = 0; r < count; ++r) finish(op, sums[r], row + r, panel);
  }
}

void multiply(const Linear& op, int row, int rows, int panel) {
  const int depth = op.weights.depth;
  const Element* operand = static_cast<const Element*>(op.operand);
  each_tile<kTileRows>(op, row, rows, panel,
                       [&](int first, int count, const Right& right, float* sums, Ahead& ahead) {
                         product(count, kPanel, operand + tiled(first, 0, depth), right, sums,
                                 kPanel, ahead);
                       });
}

}  // namespace
}  // namespace baton
