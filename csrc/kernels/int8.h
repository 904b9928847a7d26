// Linear layers on 8-bit weights.
//
// Inputs are quantised too, row by row in groups of kGroup, so a row never sees its neighbours. A
// group's dot product is an exact integer however it is computed, and the groups are scaled and
// added in order. So the bits are again the same in any batch and on any instruction set.
#pragma once

#include "linear.h"

namespace baton {
namespace {

constexpr int kInt8Rows = kRegisters == 16 ? 4 : kTileRows;
constexpr int kGroupQuads = kGroup / 4;

// One group of one input row. The operand is [row / kInt8Rows][group][row % kInt8Rows].
struct Quantised {
#ifdef BATON_DOT_INT8
  uint32_t quads[kGroupQuads];
#else
  uint32_t halves[2][kGroupQuads];  // each quad's even values and its odd ones, as 16-bit pairs
#endif
  int32_t offset;  // takes the weights' 128 out again
  float scale;
};

BATON_INLINE Quantised* groups_of(const Linear& op, int row) {
  const size_t groups = int8_groups(op.weights.depth);
  return static_cast<Quantised*>(op.operand) + row / kInt8Rows * groups * kInt8Rows +
         row % kInt8Rows;
}

size_t int8_tile_bytes(int depth) { return sizeof(Quantised) * kInt8Rows * int8_groups(depth); }

void prepare_int8(const Linear& op, int row) {
  const Input input(op, row);
  Quantised* to = groups_of(op, row);
  for (int k = 0; k < op.weights.depth; k += kGroup, to += kInt8Rows) {
    alignas(64) float values[kGroup], sizes[kGroup];
    for (int i = 0; i < kGroup; i += kLanes) {
      const Vec x = k + i < op.weights.depth ? input.at(k + i) : Vec{};
      store(values + i, x);
      store(sizes + i, (Bits)x & 0x7fffffffu);
    }
    const float largest = larger(block_maximum(sizes, kGroup), 1e-30f);
    constexpr float kRounder = 0x1.8p23f;  // the sum's low bits are the nearest integer
    alignas(64) uint32_t bits[kGroup];
    for (int i = 0; i < kGroup; i += kLanes)
      store(bits + i, load(values + i) * (127 / largest) + kRounder);
    int32_t sum = 0;
    for (int i = 0; i < kGroup; ++i) sum += int8_t(bits[i]);
    to->offset = -128 * sum;
    to->scale = largest / 127;
    for (int q = 0; q < kGroupQuads; ++q) {
      const uint32_t* x = bits + 4 * q;
#ifdef BATON_DOT_INT8
      to->quads[q] = (x[0] & 0xff) | (x[1] & 0xff) << 8 | (x[2] & 0xff) << 16 | x[3] << 24;
#else
      to->halves[0][q] = (x[0] & 0xffff) | x[2] << 16;
      to->halves[1][q] = (x[1] & 0xffff) | x[3] << 16;
#endif
    }
  }
}

template <int kRows, int kVecs>
BATON_INLINE void add_quad(Ints (&sums)[kRows][kVecs], const Quantised* left, int quad,
                           const Word* right) {
#ifdef BATON_DOT_INT8
  BATON_UNROLL
  for (int r = 0; r < kRows; ++r) {
    BATON_UNROLL
    for (int v = 0; v < kVecs; ++v)
      sums[r][v] =
          dot_quads(load<Bits>(right + v * kLanes), left[r].quads[quad] + Bits{}, sums[r][v]);
  }
#else
  BATON_UNROLL
  for (int odd = 0; odd < 2; ++odd) {
    if constexpr (kRows > 1) asm("" : "+r"(right));  // as in add_pair
    Bits w[kVecs];
    BATON_UNROLL
    for (int v = 0; v < kVecs; ++v) {
      const Bits quads = load<Bits>(right + v * kLanes);
      w[v] = odd ? (Bits)((Shorts)quads >> 8) : quads & 0x00ff00ffu;
    }
    BATON_UNROLL
    for (int r = 0; r < kRows; ++r) {
      const Bits x = left[r].halves[odd][quad] + Bits{};
      BATON_UNROLL
      for (int v = 0; v < kVecs; ++v) sums[r][v] = dot_shorts(w[v], x, sums[r][v]);
    }
  }
#endif
}

template <int kRows, int kColumns>
BATON_APART void int8_tile(const Quantised* left, const Right& right, const Word* scales,
                           int column, float* out, Ahead& ahead) {
  constexpr int kVecs = kColumns / kLanes;
  out += column;
  scales += column;
  for (int r = 0; r < kRows; ++r)
    for (int v = 0; v < kVecs; ++v) store(out + r * kPanel + v * kLanes, Vec{});
  const Word *quads = right.pieces[0] + column, *next = ahead.next;
  const size_t stride = right.stride, next_leap = ahead.leap;
  for (int k = 0; k < right.depth; k += kGroup, left += kInt8Rows, scales += kPanel) {
    asm("" : : : "memory");  // leaves the totals in `out`, and the registers to the sums
    prefetch<kColumns>(scales + 8 * kPanel);
    Ints sums[kRows][kVecs];
    BATON_UNROLL
    for (int r = 0; r < kRows; ++r) {
      BATON_UNROLL
      for (int v = 0; v < kVecs; ++v) sums[r][v] = left[r].offset + Ints{};
    }
    BATON_ROLLED
    for (int quad = 0; quad < kGroupQuads; quad += kPlanes, quads += kPanel, next += next_leap) {
      BATON_UNROLL
      for (int plane = 0; plane < kPlanes; ++plane) {
        prefetch<kColumns>(next + plane * stride);
        add_quad(sums, left, quad + plane, quads + plane * stride);
      }
    }
    BATON_UNROLL
    for (int r = 0; r < kRows; ++r) {
      BATON_UNROLL
      for (int v = 0; v < kVecs; ++v) {
        float* total = out + r * kPanel + v * kLanes;
        const Vec scale = load(scales + v * kLanes) * left[r].scale;
        store(total, load(total) + __builtin_convertvector(sums[r][v], Vec) * scale);
      }
    }
  }
  ahead.next = next;
}

template <int kRows = kInt8Rows>
BATON_INLINE void int8_product(int rows, const Quantised* left, const Right& right,
                               const Word* scales, float* out, Ahead& ahead) {
  if constexpr (kRows > 1)
    if (rows < kRows) return int8_product<kRows - 1>(rows, left, right, scales, out, ahead);
  constexpr int kColumns = is_wide(kRows) ? kPanel : kBlock;
  for (int column = 0; column < kPanel; column += kColumns)
    int8_tile<kRows, kColumns>(left, right, scales, column, out, ahead);
}

void multiply_int8(const Linear& op, int row, int rows, int panel) {
  const Word* scales = scales_of(op.weights, panel);
  each_tile<kInt8Rows>(op, row, rows, panel,
                       [&](int first, int count, const Right& right, float* sums, Ahead& ahead) {
                         int8_product(count, groups_of(op, first), right, scales, sums, ahead);
                       });
}

}  // namespace
}  // namespace baton
