// Linear layers, with RMSNorm fused before them and SwiGLU or a residual add after.
#pragma once

#include "tile.h"

namespace baton {
namespace {

BATON_INLINE float inverse_rms(const float* values, int count, float epsilon) {
  Sum squares;
  for (int i = 0; i < count; i += kBlock)
    for (int v = 0; v < kBlockVecs; ++v) {
      const Vec x = load(values + i + v * kLanes);
      squares.parts[v] += x * x;
    }
  return 1.0f / __builtin_sqrtf(squares.total() / float(count) + epsilon);
}

void prepare(const Linear& op, int row) {
  const int depth = op.weights.depth;
  const float* in = op.in + size_t(row) * depth;
  const float* norm = op.norm;
  const float scale = norm ? inverse_rms(in, depth, op.epsilon) : 1.0f;
  Element* to = static_cast<Element*>(op.operand) + tiled(row, 0, depth);
  for (int k = 0; k < depth; k += kBlock, to += kBlock * kTileRows)
    for (int i = 0; i < kBlock; i += kLanes) {
      const Vec x = load(in + k + i);
      put(to + i, round_bf16(norm ? x * scale * load(norm + k + i) : x));
    }
}

BATON_INLINE void finish(const Linear& op, const float* sums, int row, int panel) {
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

void multiply(const Linear& op, int row, int rows, int panel) {
  const int depth = op.weights.depth;
  const size_t panel_pairs = size_t(depth) / 2 * kPanel;
  const Pair* weights = op.weights.data + panel * panel_pairs;
  const Right right{&weights, 1, depth, kPanel};

  // One pass over the panel streams it. With more, the next panel arrives in the meantime.
  const int tiles = (rows + kTileRows - 1) / kTileRows;
  const int passes = tiles * (is_wide(smaller(rows, kTileRows)) ? 1 : 2);
  constexpr int kPairBytes = kPanel * sizeof(Pair), kStreamPairs = 512;
  Ahead ahead{reinterpret_cast<const char*>(weights + (passes == 1 ? kStreamPairs : panel_pairs)),
              (kPairBytes + passes - 1) / passes};

  const Element* operand = static_cast<const Element*>(op.operand);
  for (const int end = row + rows; row < end; row += kTileRows) {
    alignas(64) float sums[kTileRows][kPanel];
    const int count = smaller(kTileRows, end - row);
    product(count, kPanel, operand + tiled(row, 0, depth), right, sums[0], kPanel, ahead);
    for (int r = 0; r < count; ++r) finish(op, sums[r], row + r, panel);
  }
}

}  // namespace
}  // namespace baton
