// Linear layers, with RMSNorm fused before them and a gate or a residual add after.
#pragma once

#include "lora.h"
#include "rows.h"

namespace baton {
namespace {

// The input rows that one item multiplies should stay in a core's L2 while panels stream past.
BATON_INLINE Tiling cached_tiling(size_t tile_bytes) {
  return {kTileRows, tile_bytes, larger(4, int((224 << 10) / tile_bytes))};
}

Tiling tiling(const Matrix& matrix) {
  return cached_tiling(sizeof(Element) * kTileRows * matrix.depth);
}

void prepare(const Linear& op, int row) {
  put_row(Input(op, row), static_cast<Element*>(op.operand) + tiled(row, 0, op.weights.depth));
}

// Writes one row of one panel's products.
BATON_INLINE void finish(const Linear& op, float* sums, int row, int panel) {
  if (op.bias)
    for (int i = 0; i < kPanel; i += kLanes)
      store(sums + i, load(sums + i) + load(op.bias + panel * kPanel + i));
  float* out = op.out + size_t(row) * op.out_stride;
  if (op.ending == Ending::kGlu) {
    for (int i = 0; i < kBlock; i += kLanes)
      store(out + panel * kBlock + i,
            combine(op.activation, load(sums + i), load(sums + kBlock + i)));
    return;
  }
  out += panel * kPanel;
  const int columns = smaller(kPanel, op.out_width - panel * kPanel);
  for (int i = 0; i < columns; i += kLanes) {
    Vec value = load(sums + i);
    if (op.ending == Ending::kAdd) value = load(out + i) + value;
    if (op.ending == Ending::kGated) value = combine(op.activation, load(out + i), value);
    if (op.ending == Ending::kActivated) value = combine(op.activation, value, splat(1));
    store(out + i, value);
  }
}

BATON_APART void finish_rows(const Linear& op, float (*sums)[kPanel], int row, int rows,
                             int panel) {
  if (op.loras) expand(op.loras + row, rows, sums, panel);
  for (int r = 0; r < rows; ++r) finish(op, sums[r], row + r, panel);
}

// How many times the tiles of these rows walk along a panel.
BATON_INLINE int passes_over(int rows) {
  const auto passes_for = [](int count) { return count == 0 ? 0 : is_wide(count) ? 1 : 2; };
  return rows / kTileRows * passes_for(kTileRows) + passes_for(rows % kTileRows);
}

// Takes the rows past one panel of bf16 weights, a tile at a time.
void multiply(const Linear& op, int row, int rows, int panel) {
  const int depth = op.weights.depth;
  const size_t words = depth / 2 / kPlanes, stride = plane_stride(op.weights);
  const Word* weights = op.weights.data + panel * words * kPanel;
  const Right right{weights, depth, stride, kPanel};
  const Element* operand = static_cast<const Element*>(op.operand);

  // One pass over the panel streams it. With more, the next panel arrives in the meantime.
  const size_t passes = passes_over(rows);
  constexpr size_t kStreamWords = 192;
  Ahead ahead{weights + (passes == 1 ? kStreamWords : words * kPanel), stride,
              (kPanel + passes - 1) / passes};

  for (const int end = row + rows; row < end; row += kTileRows) {
    alignas(64) float sums[kTileRows][kPanel];
    const int count = smaller(kTileRows, end - row);
    product(count, kPanel, operand + tiled(row, 0, depth), right, sums[0], kPanel, ahead);
    finish_rows(op, sums, row, count, panel);
  }
}

}  // namespace
}  // namespace baton
