// Keys and values in bf16. Queries and weights are rounded to bf16 too, so every product is exact.
//
// A weight of zero needs a finite value, so a page's values are cleared with its first token.
#pragma once

#include "attention_tile.h"

namespace baton {
namespace {

struct Bf16Kv {
  using Left = Element;
  using Pair = Word;
  using Sums = Vec;
  static constexpr int kSpareRows = 0;

  static BATON_INLINE void write_key(const float* key, int dim, int slot, Word* keys) {
    for (int i = 0; i < dim; i += kLanes) {
      const Bits k = (Bits)round_bf16(load(key + i));
      BATON_UNROLL
      for (int lane = 0; lane < kLanes; lane += 2)
        keys[(i + lane) / 2 * kPageTokens + slot] = k[lane] >> 16 | k[lane + 1];
    }
  }

  static BATON_INLINE void write_value(const float* value, int dim, int slot, Word* values) {
    if (slot == 0) __builtin_memset(values, 0, head_words(dim, false) * sizeof(Word));
    values += slot / 2 * dim;
    for (int i = 0; i < dim; i += kLanes) {
      const Bits v = (Bits)round_bf16(load(value + i));
      store(values + i, slot % 2 ? (load<Bits>(values + i) & 0xffffu) | v : v >> 16);
    }
  }

  static BATON_INLINE float put_query(const float* query, int dim, Left* to) {
    for (int i = 0; i < dim; i += kLanes) put(to + i, round_bf16(load(query + i)));
    return 1;
  }

  template <int kRows, int kVecs>
  static BATON_INLINE void add(Vec (&sums)[kRows][kVecs], const Left* left, const Pair* right) {
    add_pair<kRowStride>(sums, left, right);
  }

  static BATON_INLINE Weighed weigh(const Scores& scores, const BlockPages&, int, float scale,
                                    Left* weights) {
    const float maximum = scores.mask();
    Sum sum;
    for (int i = 0; i < scores.width(); i += kBlock)
      for (int v = 0; v < kBlockVecs; ++v) {
        const int at = i + v * kLanes;
        const Vec weight = round_bf16(rough_exp2((load(scores.values + at) - maximum) * scale));
        sum.parts[v] += weight;
        put(weights + at, weight);
      }
    return {maximum, sum.total(), 1};
  }
};

}  // namespace
}  // namespace baton
