// Keys and values in int8, with a scale for each token and head.
//
// A few of a key's channels are often far larger than the rest, and would leave those no precision.
// So keys and queries go through a Hadamard transform, which spreads each channel over all of them
// and keeps their dot products.
//
// Queries, and a block's weights, are rounded to 16-bit integers with a scale for each row. Both
// products are then exact integers however they are computed: 512 * 127 * 32767 is below 2 ^ 31.
#pragma once

#include "attention_tile.h"

namespace baton {
namespace {

// The transform works on groups of this many channels: the largest power of two that divides `dim`.
constexpr int hadamard_size(int dim) { return dim & -dim; }

// Replaces each a and b that are kDistance lanes apart with a + b and a - b, and so on upwards.
template <int kDistance = 1>
BATON_INLINE Vec hadamard_lanes(Vec x) {
  if constexpr (kDistance == kLanes) {
    return x;
  } else {
    Vec other;
    Bits signs;
    BATON_UNROLL
    for (int lane = 0; lane < kLanes; ++lane) {
      other[lane] = x[lane ^ kDistance];
      signs[lane] = lane & kDistance ? 0x80000000u : 0;
    }
    return hadamard_lanes<2 * kDistance>(other + (Vec)((Bits)x ^ signs));
  }
}

BATON_INLINE void hadamard(const float* in, int dim, float* out) {
  for (int i = 0; i < dim; i += kLanes) store(out + i, hadamard_lanes(load(in + i)));
  for (int distance = kLanes; distance < hadamard_size(dim); distance *= 2)
    for (int from = 0; from < dim; from += 2 * distance)
      for (int i = from; i < from + distance; i += kLanes) {
        const Vec a = load(out + i), b = load(out + i + distance);
        store(out + i, a + b);
        store(out + i + distance, a - b);
      }
}

// Rounds values to integers from -limit to limit, and returns what one unit stands for.
BATON_INLINE float to_integers(const float* values, int count, float limit, int16_t* out) {
  Vec sizes[kBlockVecs];
  for (Vec& size : sizes) size = splat(1e-30f);
  for (int i = 0; i < count; i += kBlock)
    for (int v = 0; v < kBlockVecs; ++v)
      sizes[v] = larger((Vec)(load<Bits>(values + i + v * kLanes) & 0x7fffffffu), sizes[v]);
  const float largest = block_maximum(reinterpret_cast<const float*>(sizes), kBlock);
  const float factor = limit / largest;
  constexpr float kRounder = 0x1.8p23f;  // the sum's low bits are the nearest integer
  for (int i = 0; i < count; i += kLanes)
    store(out + i, __builtin_convertvector((Bits)(load(values + i) * factor + kRounder), Halves));
  return largest / limit;
}

// Widens kLanes pairs of bytes to pairs of 16-bit values.
BATON_INLINE Bits load_widened(const void* from) {
#if BATON_LANES == 16 && defined(__AVX512BW__)
  return (Bits)_mm512_cvtepi8_epi16(load<__m256i>(from));
#elif BATON_LANES == 8 && defined(__AVX2__)
  return (Bits)_mm256_cvtepi8_epi16(load<__m128i>(from));
#else
  using Narrow = int8_t __attribute__((vector_size(kLanes * 2)));
  using Wide = int16_t __attribute__((vector_size(kLanes * 4)));
  return (Bits) __builtin_convertvector(load<Narrow>(from), Wide);
#endif
}

struct Int8Kv {
  using Left = int16_t;
  using Pair = int8_t[2];
  using Sums = Ints;
  static constexpr int kSpareRows = kLanes < 16;  // `add` needs the registers of one more row

  // Where a head's scales start, in words.
  static constexpr int scales_at(int dim) { return kPageTokens * dim / 4; }

  static BATON_INLINE void write_key(const float* key, int dim, int slot, Word* keys) {
    alignas(64) float spread[kMaxHeadDim];
    alignas(64) int16_t rounded[kMaxHeadDim];
    hadamard(key, dim, spread);
    store(keys + scales_at(dim) + slot, to_integers(spread, dim, 127, rounded));
    Pair* pair = reinterpret_cast<Pair*>(keys) + slot;
    for (int i = 0; i < dim; i += 2, pair += kPageTokens)
      (*pair)[0] = int8_t(rounded[i]), (*pair)[1] = int8_t(rounded[i + 1]);
  }

  static BATON_INLINE void write_value(const float* value, int dim, int slot, Word* values) {
    alignas(64) int16_t rounded[kMaxHeadDim];
    store(values + scales_at(dim) + slot, to_integers(value, dim, 127, rounded));
    Pair* pairs = reinterpret_cast<Pair*>(values) + slot / 2 * dim;
    for (int i = 0; i < dim; i += kLanes) {
      const Halves v = load<Halves>(rounded + i);
      store(pairs + i, slot % 2 ? (load<Halves>(pairs + i) & 0xff) | v << 8 : v & 0xff);
    }
  }

  static BATON_INLINE float put_query(const float* query, int dim, Left* to) {
    alignas(64) float spread[kMaxHeadDim];
    hadamard(query, dim, spread);
    return to_integers(spread, dim, 32767, to) / float(hadamard_size(dim));
  }

  template <int kRows, int kVecs>
  static BATON_INLINE void add(Ints (&sums)[kRows][kVecs], const Left* left, const Pair* right) {
    Bits pairs[kVecs];
    BATON_UNROLL
    for (int v = 0; v < kVecs; ++v) pairs[v] = load_widened(right + v * kLanes);
    BATON_UNROLL
    for (int r = 0; r < kRows; ++r) {
      const Bits x = load<Word>(left + r * kRowStride) + Bits{};
      BATON_UNROLL
      for (int v = 0; v < kVecs; ++v) sums[r][v] = dot_shorts(pairs[v], x, sums[r][v]);
    }
  }

  // The weights take in the values' scales.
  static BATON_INLINE Weighed weigh(const Scores& scores, const BlockPages& pages, int dim,
                                    float scale, Left* weights) {
    for (int p = 0; p < scores.pages; ++p) {
      float* at = scores.values + p * kPageTokens;
      const Word* scales = pages.heads[p][0] + scales_at(dim);
      for (int i = 0; i < kPageTokens; i += kLanes)
        store(at + i, load(at + i) * (load(scales + i) * scores.unit));
    }
    const float maximum = scores.mask();
    Sum sum;
    for (int p = 0; p < scores.pages; ++p) {
      float* at = scores.values + p * kPageTokens;
      const Word* scales = pages.heads[p][1] + scales_at(dim);
      BATON_UNROLL
      for (int i = 0; i < kPageTokens; i += kLanes) {
        const Vec weight = rough_exp2((load(at + i) - maximum) * scale);
        sum.parts[i / kLanes % kBlockVecs] += weight;
        // A token that was never written may have any scale. This makes its NaN a zero.
        store(at + i, larger(weight * load(scales + i), Vec{}));
      }
    }
    return {maximum, sum.total(), to_integers(scores.values, scores.width(), 32767, weights)};
  }
};

}  // namespace
}  // namespace baton
