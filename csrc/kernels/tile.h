// The inner loop in bf16: a few rows times a few columns. Attention shares `add_pair`.
#pragma once

#include "vec.h"

namespace baton {
namespace {

// Three quarters of the registers hold sums.
constexpr int kSums = kRegisters * 3 / 4;
constexpr int kTileRows = kSums / larger(2, kBlockVecs);

// Whether a tile of this many rows has registers for a whole panel's columns.
constexpr bool is_wide(int rows) { return rows * (kPanel / kLanes) <= kSums; }

// sums[r][v] += left(r) * right(v). Whichever side is shorter is kept in registers.
template <int kRows, int kVecs>
BATON_INLINE void add_outer(Vec (&sums)[kRows][kVecs], const auto& left, const auto& right) {
  constexpr bool kKeepsLeft = kRows < kVecs;
  constexpr int kShorter = smaller(kRows, kVecs), kLonger = larger(kRows, kVecs);
  Vec kept[kShorter];
  BATON_UNROLL
  for (int i = 0; i < kShorter; ++i) kept[i] = kKeepsLeft ? left(i) : right(i);
  BATON_UNROLL
  for (int j = 0; j < kLonger; ++j) {
    const Vec other = kKeepsLeft ? right(j) : left(j);
    BATON_UNROLL
    for (int i = 0; i < kShorter; ++i) {
      Vec& sum = kKeepsLeft ? sums[i][j] : sums[j][i];
      sum = multiply_add(other, kept[i], sum);
    }
  }
}

// The left side of a product is tiled as [row / kTileRows][k / kBlock][row % kTileRows][k %
// kBlock].
BATON_INLINE size_t tiled(int row, int k, int depth) {
  return size_t(row / kTileRows) * kTileRows * depth + k / kBlock * kBlock * kTileRows +
         row % kTileRows * kBlock + k % kBlock;
}

// The right side. The columns of word w start at w % kPlanes * stride + w / kPlanes * leap.
struct Right {
  const Word* data;
  int depth;
  size_t stride;
  size_t leap;
};

// Memory that will be needed soon. It is fetched a little at a time while the tile computes, by a
// walk like that over the right side.
struct Ahead {
  const Word* next;
  size_t stride;
  size_t leap;
};

// As many bytes as a tile of this width reads for each word along K.
template <int kColumns>
BATON_INLINE void prefetch(const Word* address) {
  for (int i = 0; i < kColumns; i += 16) __builtin_prefetch(address + i, 0, 2);
}

// The left side's rows are kStride apart.
template <int kStride, int kRows, int kVecs>
BATON_INLINE void add_pair(Vec (&sums)[kRows][kVecs], const Element* left, const Word* right) {
#ifdef BATON_DOT_BF16
  BATON_UNROLL
  for (int r = 0; r < kRows; ++r) {
    const Bits x = load<Word>(left + r * kStride) + Bits{};
    BATON_UNROLL
    for (int v = 0; v < kVecs; ++v)
      sums[r][v] = dot_pairs(x, load<Bits>(right + v * kLanes), sums[r][v]);
  }
#else
  BATON_UNROLL
  for (int odd = 1; odd >= 0; --odd) {
    // Hides that both halves load the same pairs: keeping them in registers would spill sums.
    if constexpr (kRows > 2) asm("" : "+r"(right));
    const auto weights = [&](int v) BATON_INLINE_LAMBDA {
      const Bits pairs = load<Bits>(right + v * kLanes);
      return !odd ? even_of(pairs) : kRows * kVecs == kSums ? odd_of_tight(pairs) : odd_of(pairs);
    };
    add_outer(
        sums, [&](int r) BATON_INLINE_LAMBDA { return splat(left[r * kStride + odd]); }, weights);
  }
#endif
}

template <int kRows, int kColumns>
BATON_APART void tile(const Element* left, const Right& right, int column, float* out,
                      int out_stride, Ahead& ahead) {
  constexpr int kVecs = kColumns / kLanes;
  Vec sums[kRows][kVecs] = {};
  const Word* next = ahead.next;
  const size_t stride = right.stride, leap = right.leap;
  const size_t next_stride = ahead.stride, next_leap = ahead.leap;
  const Word* pairs = right.data + column;
  for (int k = 0; k < right.depth; k += 2 * kPlanes, pairs += leap, next += next_leap) {
    BATON_UNROLL
    for (int plane = 0; plane < kPlanes; ++plane, left += 2) {
      prefetch<kColumns>(next + plane * next_stride);
      add_pair<kBlock>(sums, left, pairs + plane * stride);
    }
    if (k % kBlock) left += kBlock * (kTileRows - 1);
  }
  ahead.next = next;
  BATON_UNROLL
  for (int r = 0; r < kRows; ++r) {
    BATON_UNROLL
    for (int v = 0; v < kVecs; ++v) store(out + size_t(r) * out_stride + v * kLanes, sums[r][v]);
  }
}

// out[rows][columns] = left * right, for at most kTileRows rows.
template <int kRows = kTileRows>
BATON_INLINE void product(int rows, int columns, const Element* left, const Right& right,
                          float* out, int out_stride, Ahead& ahead) {
  if constexpr (kRows > 1)
    if (rows < kRows) return product<kRows - 1>(rows, columns, left, right, out, out_stride, ahead);
  int column = 0;
  if constexpr (is_wide(kRows))
    for (; column + kPanel <= columns; column += kPanel)
      tile<kRows, kPanel>(left, right, column, out + column, out_stride, ahead);
  for (; column < columns; column += kBlock)
    tile<kRows, kBlock>(left, right, column, out + column, out_stride, ahead);
}

}  // namespace
}  // namespace baton
