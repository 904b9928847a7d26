// Attention's inner loop, a few rows times a head's keys or values, and what both KV types share.
#pragma once

#include "attention_op.h"
#include "tile.h"

namespace baton {
namespace {

constexpr int kBlockPages = kKeyBlock / kPageTokens;
// Of queries, scores, weights and results. The padding puts rows in different cache sets.
constexpr int kRowStride = larger(kKeyBlock, kMaxHeadDim) + 2 * kBlock;

// Where one head's keys and values are, for a block. Beyond `count`, the last page is repeated.
struct BlockPages {
  const Word* heads[kBlockPages][2];  // keys, then values
  int count;
};

// Fetches the next block a little at a time, while this one is computed. It reads the keys and
// values of two pages side by side, since a core reads four streams faster than one.
class Prefetcher {
 public:
  static constexpr int kStreams = 4, kLineWords = 16;
  static constexpr int kStepBytes = kStreams * kLineWords * sizeof(Word);

  BATON_INLINE Prefetcher(const BlockPages& pages, int head_words)
      : next_(pages.heads), end_(next_ + pages.count), words_(head_words) {}

  BATON_INLINE void step() {
    if (next_ >= end_) return;
    BATON_UNROLL
    for (int i = 0; i < kStreams; ++i) __builtin_prefetch(next_[i / 2][i % 2] + word_, 0, 2);
    if ((word_ += kLineWords) == words_) word_ = 0, next_ += 2;
  }

  BATON_INLINE void finish() {
    while (next_ < end_) step();
  }

 private:
  const Word* const (*next_)[2], * const (*end_)[2];
  size_t word_ = 0, words_;
};

// The right side of a product: the keys or the values of pages that follow one another along K.
struct Pages {
  const Word* const* heads;  // every other one, as in BlockPages
  int count;
  int pairs;  // along K, in each page
  int columns;
};

// The keys of a block that one query sees.
struct Visible {
  int from, to;
};

// One query's scores for a block.
struct Scores {
  float* values;
  int pages;
  Visible seen;
  float unit;  // what the query was divided by

  BATON_INLINE int width() const { return pages * kPageTokens; }

  // Hides the other keys, and gives the largest score that is left.
  BATON_INLINE float mask() const {
    for (int i = 0; i < seen.from; ++i) values[i] = -kInfinity;
    for (int i = seen.to; i < width(); ++i) values[i] = -kInfinity;
    return block_maximum(values, width());
  }
};

// The weights that one query gave to a block's keys. Its weighted values are kept beside it.
struct Weighed {
  float maximum;
  float total;
  float unit;  // multiplies the weighted values
};

template <class Kv, int kRows, int kColumns>
BATON_APART void page_tile(const typename Kv::Left* left, const Pages& right, int column,
                           float* out, Prefetcher& shared) {
  constexpr int kVecs = kColumns / kLanes;
  // So that memory is fetched as fast as it is used.
  constexpr int kPairsPerStep =
      smaller<int>(kBlock / 2, Prefetcher::kStepBytes / (kColumns * sizeof(typename Kv::Pair)));
  typename Kv::Sums sums[kRows][kVecs] = {};
  Prefetcher prefetcher = shared;  // in registers
  const size_t stride = right.columns;
  for (int page = 0; page < right.count; ++page) {
    auto pairs = reinterpret_cast<const typename Kv::Pair*>(right.heads[2 * page]) + column;
    const auto* end = left + 2 * right.pairs;
    do {
      prefetcher.step();
      BATON_UNROLL
      for (int i = 0; i < kPairsPerStep; ++i, left += 2, pairs += stride)
        Kv::add(sums, left, pairs);
    } while (left != end);
  }
  shared = prefetcher;
  BATON_UNROLL
  for (int r = 0; r < kRows; ++r) {
    BATON_UNROLL
    for (int v = 0; v < kVecs; ++v)
      store(out + r * kRowStride + column + v * kLanes, __builtin_convertvector(sums[r][v], Vec));
  }
}

// out[rows][right.columns] = left * right, for at most kTileRows rows.
template <class Kv, int kRows = kTileRows>
BATON_INLINE void times_pages(int rows, const typename Kv::Left* left, const Pages& right,
                              float* out, Prefetcher& prefetcher) {
  if constexpr (kRows > 1)
    if (rows < kRows) return times_pages<Kv, kRows - 1>(rows, left, right, out, prefetcher);
  int column = 0;
  if constexpr (kRows == 1 && kLanes >= 8)
    for (; column + 2 * kPanel <= right.columns; column += 2 * kPanel)
      page_tile<Kv, kRows, 2 * kPanel>(left, right, column, out, prefetcher);
  if constexpr (is_wide(kRows + Kv::kSpareRows))
    for (; column + kPanel <= right.columns; column += kPanel)
      page_tile<Kv, kRows, kPanel>(left, right, column, out, prefetcher);
  for (; column < right.columns; column += kBlock)
    page_tile<Kv, kRows, kBlock>(left, right, column, out, prefetcher);
}

}  // namespace
}  // namespace baton
