// Linear layers on f16 and fp8 weights.
//
// Inputs are rounded to bf16, so every product is exact. Each group is summed in order along K, and
// the groups are scaled and added in order.
#pragma once

#include "linear.h"
#include "panel.h"

namespace baton {
namespace {

// The operand is [row / kTileRows][k][row % kTileRows].
BATON_INLINE float* floats_for(const Linear& op, int row) {
  return static_cast<float*>(op.operand) +
         size_t(row / kTileRows) * kTileRows * padded_depth(op.weights) + row % kTileRows;
}

Tiling float_tiling(const Matrix& matrix) {
  return cached_tiling(sizeof(float) * kTileRows * padded_depth(matrix));
}

void prepare_float(const Linear& op, int row) {
  const Input input(op, row);
  float* to = floats_for(op, row);
  for (int k = 0; k < padded_depth(op.weights); k += kLanes) {
    const Vec x = round_bf16(input.padded(k));
    for (int lane = 0; lane < kLanes; ++lane) to[(k + lane) * kTileRows] = x[lane];
  }
}

// Adds one group to `totals`.
template <Codes kCodes, int kRows>
BATON_APART void float_tile(const float* left, const Panel& panel, int first, int end,
                            float* totals, Ahead& ahead) {
  constexpr int kColumns = is_wide(kRows) ? kPanel : kBlock, kVecs = kColumns / kLanes;
  const Word* next = ahead.next;
  const size_t stride = ahead.stride, leap = ahead.leap;
  for (int column = 0; column < kPanel; column += kColumns) {
    Vec sums[kRows][kVecs] = {};
    for (int k = first; k < end; k += kStep) {
      const Word* step = panel.step(k);
      for (int i = 0; i < kStep; i += kPlanes, next += leap) {
        BATON_UNROLL
        for (int plane = 0; plane < kPlanes; ++plane) {
          __builtin_prefetch(next + plane * stride, 0, 2);
          const float* inputs = left + (k + i + plane) * kTileRows;
          const auto weights = [&](int v) BATON_INLINE_LAMBDA {
            return floats_of(step, kCodes, i + plane, column + v * kLanes);
          };
          add_outer(sums, [&](int r) BATON_INLINE_LAMBDA { return splat(inputs[r]); }, weights);
        }
      }
    }
    BATON_UNROLL
    for (int v = 0; v < kVecs; ++v) {
      Vec scale = splat(1);
      if (kCodes == Codes::kFp8)
        scale = panel.factors(Scales::kF32, Offsets::kNone, first, column + v * kLanes).scale *
                kFp8Scale;
      BATON_UNROLL
      for (int r = 0; r < kRows; ++r) {
        float* total = totals + r * kPanel + column + v * kLanes;
        store(total, load(total) + sums[r][v] * scale);
      }
    }
  }
  ahead.next = next;
}

template <Codes kCodes, int kRows = kTileRows>
BATON_INLINE auto float_tile_for(int rows) {
  if constexpr (kRows > 1)
    if (rows < kRows) return float_tile_for<kCodes, kRows - 1>(rows);
  return float_tile<kCodes, kRows>;
}

void multiply_float(const Linear& op, int first, int rows, int panel_number) {
  const Layout& layout = op.weights.layout;
  const Panel panel(op.weights, panel_number);
  const int depth = padded_depth(op.weights);
  panel.prefetch_factors(0, depth, depth);
  // One tile streams the panel. With more, the next panel arrives in the meantime.
  const Word* next = panel.first_plane(rows <= kTileRows ? 2 * layout.group : depth);
  Ahead ahead{next, panel.stride(),
              size_t(divide_up(kPanel * layout.bits / 32, passes_over(rows)))};
  for (int row = first; row < first + rows; row += kTileRows) {
    const int count = smaller(kTileRows, first + rows - row);
    const auto tile = layout.codes == Codes::kF16 ? float_tile_for<Codes::kF16>(count)
                                                  : float_tile_for<Codes::kFp8>(count);
    alignas(64) float totals[kTileRows][kPanel] = {};
    for (int k = 0; k < depth; k += layout.group)
      tile(floats_for(op, row), panel, k, smaller(depth, k + layout.group), totals[0], ahead);
    finish_rows(op, totals, row, count, panel_number);
  }
}

}  // namespace
}  // namespace baton
