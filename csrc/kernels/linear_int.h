// Linear layers on integer weights.
//
// Inputs are quantized to 8 bits too, each row by itself, in runs of 16 to 64 that lie within one
// group of the weights. A run's dot product is an exact integer however it is computed, and the
// runs are scaled and added in order. So the bits are the same in any batch and on any CPU.
//
// A panel is taken a slice at a time. Its factors and levels are unpacked into the L1 cache, and
// every row is multiplied by them. For a few rows, the levels are unpacked in registers.
#pragma once

#include "linear.h"
#include "panel.h"

namespace baton {
namespace {

constexpr int kIntRows = kPortable ? 1 : kLanes == 16 ? 8 : 6;  // in a tile
constexpr int kIntItemRows = 144;  // that share the work of unpacking a panel
constexpr int kFusedRows = 6;      // the most for which levels are unpacked in registers
constexpr int kSlice = kSuperGroup;

// Without a dot product, sums are 16 bits wide. Levels above 63 would overflow them, so each of
// their nibbles is multiplied by itself.
constexpr int digits_for(int level_bits) { return level_bits > 6 && !kHasDot ? 2 : 1; }

// One run of one input row. The operand is [slice][tile][run][row % kIntRows].
template <int kRun>
struct Inputs {
  int8_t values[kRun];
  float scale;
  float minus_sum;  // of the values
};

// Calls `work` with the length of a run as a constant.
template <class Work>
BATON_INLINE auto with_run(const Layout& layout, const Work& work) {
  if (layout.group == 16) return work.template operator()<16>();
  if (layout.group == 32) return work.template operator()<32>();
  return work.template operator()<64>();
}

template <int kRun>
BATON_INLINE Inputs<kRun>* inputs_of(const Linear& op, int row, int slice) {
  const size_t tiles = divide_up(op.rows, kIntRows), tile = row / kIntRows;
  return static_cast<Inputs<kRun>*>(op.operand) +
         (slice / kSlice * tiles + tile) * (kSlice / kRun) * kIntRows + row % kIntRows;
}

Tiling int_tiling(const Matrix& matrix) {
  const size_t slice_bytes =
      with_run(matrix.layout, []<int kRun>() { return sizeof(Inputs<kRun>) * (kSlice / kRun); });
  return {kIntRows, slice_bytes * divide_up(matrix.depth, kSlice) * kIntRows,
          kIntItemRows / kIntRows};
}

template <int kRun>
BATON_INLINE void quantize_run(const Input& input, int k, Inputs<kRun>& to) {
  Vec values[kRun / kLanes], sizes = splat(1e-30f);
  for (int v = 0; v < kRun / kLanes; ++v) {
    values[v] = input.padded(k + v * kLanes);
    sizes = larger((Vec)((Bits)values[v] & 0x7fffffffu), sizes);
  }
  const float largest = across_lanes(sizes, [](auto a, auto b) { return larger(a, b); });
  constexpr float kRounder = 0x1.8p23f;  // the sum's low bits are the nearest integer
  alignas(64) uint32_t bits[kRun];
  Vec sums = {};
  for (int v = 0; v < kRun / kLanes; ++v) {
    const Vec shifted = values[v] * (127 / largest) + kRounder;
    store(bits + v * kLanes, shifted);
    sums -= shifted - kRounder;
  }
  for (int i = 0; i < kRun; ++i) to.values[i] = int8_t(bits[i]);
  to.scale = largest / 127;
  to.minus_sum =
      across_lanes(sums, [](auto a, auto b) { return a + b; });  // exact, so in any order
}

void prepare_int(const Linear& op, int row) {
  const Input input(op, row);
  const int depth = padded_depth(op.weights);
  with_run(op.weights.layout, [&]<int kRun>() {
    for (int slice = 0; slice < depth; slice += kSlice) {
      Inputs<kRun>* to = inputs_of<kRun>(op, row, slice);
      for (int k = slice; k < smaller(depth, slice + kSlice); k += kRun, to += kIntRows)
        quantize_run(input, k, *to);
    }
  });
}

// A panel's levels as they are stored. `at` gives one digit of a quad, ready for `dot_quads`.
template <int kBits, int kLevelBits = kBits>
struct PackedLevels {
  static constexpr int kWidth = larger(4, kLevelBits), kDigits = digits_for(kLevelBits);
  Panel panel;
  Bits table;

  BATON_INLINE const Word* step(int k) const { return panel.step(k); }

  BATON_INLINE Bits at(const Word* step, int quad, int digit) const {
    Bits levels = codes_of(step, kBits, quad);
    if (kLevelBits != kBits) levels = look_up(table, levels);
    return kDigits == 1 ? levels ^ kDotBias * kEachByte : levels >> 4 * digit & 15 * kEachByte;
  }
};

// A slice's levels in the L1 cache, as [quad][digit][column].
template <int kLevelBits>
struct UnpackedLevels {
  static constexpr int kWidth = kLevelBits, kDigits = digits_for(kLevelBits);
  Word* words;

  BATON_INLINE Word* step(int k) const { return words + k % kSlice / 4 * kDigits * kPanel; }

  BATON_INLINE Bits at(const Word* step, int quad, int digit) const {
    return load<Bits>(step + (quad * kDigits + digit) * kPanel);
  }
};

template <class Packed>
BATON_APART void unpack_levels(const Packed from, int k, int end, Word* to) {
  for (; k < end; k += kStep, to += kStepQuads * Packed::kDigits * kPanel) {
    const Word* step = from.step(k);
    for (int column = 0; column < opaque(kPanel); column += kLanes) {
      BATON_UNROLL
      for (int i = 0; i < kStepQuads * Packed::kDigits; ++i)
        store(to + i * kPanel + column,
              from.at(step + column, i / Packed::kDigits, i % Packed::kDigits));
    }
  }
}

// The factors of each run of a slice.
using SliceFactors = Factors[kSlice / 16][kPanel / kLanes];

template <Scales kScales, Offsets kOffsets>
BATON_APART void unpack_factors(const Panel panel, int run, int k, int end,
                                SliceFactors& __restrict to) {
  for (int v = 0; v < opaque(kPanel / kLanes); ++v) {
    const Factors supers = panel.super_factors(kScales, kOffsets, k, v * kLanes);
    for (int i = 0, at = k; at < end; at += run, ++i)
      to[i][v] = panel.factors(kScales, kOffsets, at, v * kLanes, supers);
  }
}

template <Scales kScales>
BATON_INLINE auto factor_unpacker(Offsets offsets) {
  return offsets == Offsets::kNone     ? unpack_factors<kScales, Offsets::kNone>
         : offsets == Offsets::kStored ? unpack_factors<kScales, Offsets::kStored>
                                       : unpack_factors<kScales, Offsets::kZeroPoints>;
}

BATON_INLINE auto factor_unpacker(const Layout& layout) {
  return layout.scales == Scales::kF32    ? factor_unpacker<Scales::kF32>(layout.offsets)
         : layout.scales == Scales::kF16  ? factor_unpacker<Scales::kF16>(layout.offsets)
         : layout.scales == Scales::kBf16 ? factor_unpacker<Scales::kBf16>(layout.offsets)
                                          : factor_unpacker<Scales::kInt8>(layout.offsets);
}

// The next slice's codes, fetched a little at a time while tiles compute.
struct Upcoming {
  const char* next;
  size_t stride;  // between planes
  int leap;       // bytes of each plane, for each step of a tile

  template <int kLines>
  BATON_INLINE void fetch() {
    for (int line = 0; line < kLines; ++line)
      for (int plane = 0; plane < kPlanes; ++plane)
        __builtin_prefetch(next + plane * stride + line * 64, 0, 2);
    next += leap;
  }
};

// The dot products of the run that starts at quad `first` of a step, and may go on into the next.
template <int kRun, int kRows, int kVecs, class Levels>
BATON_INLINE void dot_run(const Inputs<kRun>* left, const Levels& right, const Word* const* steps,
                          int first, Ints (&sums)[kRows][kVecs]) {
  constexpr int kDigits = Levels::kDigits;
  // A pass is as many quads as can be added up without overflow.
  constexpr int kQuads =
      kHasDot ? kRun / 4 : smaller(kRun / 4, 128 >> (kDigits == 2 ? 4 : Levels::kWidth));
  BATON_UNROLL
  for (int pass = 0; pass < kRun / 4 / kQuads * kDigits; ++pass) {
    asm("" : : : "memory");  // so that nothing that was loaded before is kept in a register
    const int digit = pass % kDigits;
    Bits partial[kRows][kVecs];
    BATON_UNROLL
    for (int i = 0; i < kQuads; ++i) {
      const int quad = pass / kDigits * kQuads + i, stored = first + quad;
      Bits levels[kVecs];
      BATON_UNROLL
      for (int v = 0; v < kVecs; ++v)
        levels[v] = right.at(steps[stored / kStepQuads] + v * kLanes, stored % kStepQuads, digit);
      BATON_UNROLL
      for (int r = 0; r < kRows; ++r) {
        const Bits x = load<Word>(left[r].values + 4 * quad) + Bits{};
        BATON_UNROLL
        for (int v = 0; v < kVecs; ++v)
          partial[r][v] = i ? dot_quads(levels[v], x, partial[r][v]) : dot_quads(levels[v], x);
      }
    }
    BATON_UNROLL
    for (int r = 0; r < kRows; ++r) {
      BATON_UNROLL
      for (int v = 0; v < kVecs; ++v) {
        const Ints whole = widen(partial[r][v], digit ? 16 : 1);
        sums[r][v] = pass ? sums[r][v] + whole : whole;
      }
    }
  }
}

template <int kRun, int kRows, int kVecs>
BATON_INLINE void add_run(const Inputs<kRun>* left, const Factors* factors,
                          const Ints (&sums)[kRows][kVecs], float* __restrict totals) {
  BATON_UNROLL
  for (int r = 0; r < kRows; ++r) {
    const Vec scale = splat(left[r].scale), minus_sum = splat(left[r].minus_sum);
    BATON_UNROLL
    for (int v = 0; v < kVecs; ++v) {
      Vec product = __builtin_convertvector(sums[r][v], Vec);
      if (kDotBias) product -= minus_sum * float(kDotBias);
      product = fused(minus_sum, factors[v].offset, product * factors[v].scale);
      float* total = totals + r * kPanel + v * kLanes;
      store(total, fused(product, scale, load(total)));
    }
  }
}

// Adds a slice's products to `totals`. It fetches kLines of each plane for each step.
template <int kRows, int kLines, int kRun, class Levels>
BATON_APART void int_tile(const Inputs<kRun>* left, const Levels right, const SliceFactors& factors,
                          int k, int end, float* totals, Upcoming& upcoming) {
  constexpr int kColumns = kLanes == 16 || kRows == 1 ? kPanel : kBlock;
  constexpr int kSteps = larger(1, kRun / kStep), kRuns = larger(1, kStep / kRun);
  Upcoming ahead = upcoming;
  for (int run = 0; k < end; k += kSteps * kStep, run += kRuns) {
    for (int i = 0; i < kSteps; ++i) ahead.fetch<kLines>();
    const Word* steps[kSteps];
    for (int i = 0; i < kSteps; ++i) steps[i] = right.step(k + i * kStep);
    int column = 0;
    do {
      BATON_UNROLL
      for (int i = 0; i < kRuns; ++i) {
        Ints sums[kRows][kColumns / kLanes];
        const Inputs<kRun>* inputs = left + (run + i) * kIntRows;
        dot_run(inputs, right, steps, i * kRun / 4, sums);
        add_run(inputs, factors[run + i] + column / kLanes, sums, totals + column);
      }
      for (const Word*& step : steps) step += kColumns;
    } while (kColumns < kPanel && (column += kColumns) < opaque(kPanel));
  }
  upcoming.next = ahead.next;
}

// Up to kRows rows, as one full tile or as tiles of 4, 2 and 1.
template <int kRows, int kLines, int kRun, class Levels>
BATON_INLINE void int_tiles(int rows, const Inputs<kRun>* left, const Levels& right,
                            const SliceFactors& factors, int k, int end, float* totals,
                            Upcoming& upcoming) {
  const int done = rows >= kRows ? kRows : 0;
  if (done) int_tile<kRows, kLines>(left, right, factors, k, end, totals, upcoming);
  if constexpr (kRows > 1)
    int_tiles<(kRows > 4 ? 4 : kRows / 2), kLines>(rows - done, left + done, right, factors, k, end,
                                                   totals + done * kPanel, upcoming);
}

// One tile of just so many rows.
template <int kRows, int kLines>
BATON_INLINE void fused_tile(int rows, auto&&... arguments) {
  if constexpr (kRows > 1)
    if (rows < kRows) return fused_tile<kRows - 1, kLines>(rows, arguments...);
  int_tile<kRows, kLines>(arguments...);
}

// Rarer layouts always go through the cache, which keeps the build short.
constexpr bool is_common(int bits, int run) { return bits < 4 ? run == 16 : bits == 6 || run > 16; }

template <int kRun, int kBits, int kLevelBits = kBits>
BATON_APART void multiply_runs(const Linear& op, int row, int rows, int panel_number) {
  using Packed = PackedLevels<kBits, kLevelBits>;
  const Layout& layout = op.weights.layout;
  const Panel panel(op.weights, panel_number);
  const Packed packed{panel, lookup_table(layout.levels)};
  const auto unpack_slice_factors = factor_unpacker(layout);
  const int depth = padded_depth(op.weights);
  constexpr bool kCanFuse = !kPortable && is_common(kBits, kRun);
  const int tiles =
      kCanFuse && rows <= kFusedRows ? 1 : rows / kIntRows + __builtin_popcount(rows % kIntRows);
  constexpr int kPlaneBytes = kBits * kPanel * sizeof(Word) / kPlanes;
  Upcoming upcoming{nullptr, panel.stride() * sizeof(Word), divide_up(kPlaneBytes, tiles)};

  SliceFactors factors;
  alignas(64) Word levels[kSlice / 4 * Packed::kDigits * kPanel];
  alignas(64) float totals[kIntItemRows][kPanel];
  __builtin_memset(totals, 0, rows * sizeof totals[0]);
  for (int k = 0; k < depth; k += kSlice) {
    const int end = smaller(depth, k + kSlice);
    upcoming.next = reinterpret_cast<const char*>(panel.first_plane(k + kSlice));
    panel.prefetch_factors(k, end, depth);
    unpack_slice_factors(panel, kRun, k, end, factors);
    if constexpr (kCanFuse)
      if (rows <= kFusedRows) {
        fused_tile<kFusedRows, divide_up(kPlaneBytes, 64)>(
            rows, inputs_of<kRun>(op, row, k), packed, factors, k, end, totals[0], upcoming);
        continue;
      }
    unpack_levels(packed, k, end, levels);
    const UnpackedLevels<kHasDot ? 8 : Packed::kWidth> unpacked{levels};
    for (int r = 0; r < rows; r += kIntRows)
      int_tiles<kIntRows, 1>(smaller(kIntRows, rows - r), inputs_of<kRun>(op, row + r, k), unpacked,
                             factors, k, end, totals[r], upcoming);
  }
  finish_rows(op, totals, row, rows, panel_number);
}

void multiply_int(const Linear& op, int row, int rows, int panel) {
  const Layout& layout = op.weights.layout;
  if (layout.top_level >= 32) return multiply_runs<32, 4, 8>(op, row, rows, panel);
  if (layout.top_level > 0) return multiply_runs<32, 4, 5>(op, row, rows, panel);
  if (layout.bits == 5) return multiply_runs<32, 5>(op, row, rows, panel);
  if (layout.bits == 6) return multiply_runs<16, 6>(op, row, rows, panel);
  with_run(layout, [&]<int kRun>() {
    if (layout.bits == 2) return multiply_runs<kRun, 2>(op, row, rows, panel);
    if (layout.bits == 3) return multiply_runs<kRun, 3>(op, row, rows, panel);
    if (layout.bits == 4) return multiply_runs<kRun, 4>(op, row, rows, panel);
    multiply_runs<kRun, 8>(op, row, rows, panel);
  });
}

}  // namespace
}  // namespace baton
