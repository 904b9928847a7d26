// How a matrix of weights lies in memory. backends/native/packing.py writes it.
//
// Columns are taken a panel at a time, and a word of each of a panel's columns lies side by side.
// A panel's words are dealt out to kPlanes planes, so that one walk along K reads several streams.
//
// bf16 is [word % kPlanes][panel][word / kPlanes][column], where a word is a pair of values.
//
// Every other layout is padded to kDepthUnit and cut into steps of kStep inputs. Step s of the
// matrix, counted through all its panels, is number s / kPlanes in plane s % kPlanes.
//  - f16 and fp8: a step is [input][column].
//  - Integers: a step is [word][column], with a word for each bit of a code. A code is split into
//    a low field of 2, 4 or 8 bits and a high field of the rest. A field of w bits takes w words.
//    Input i has it in byte i % 4 of word i / 4 * w / 8, from bit i / 4 * w % 8.
// The planes are followed by each panel's factors: its scales, offsets, super scales and super
// offsets, each as [group][column]. backends/quantized.py says what they mean.
#pragma once

#include <cstddef>
#include <cstdint>

namespace baton {

// Values that are neighbours along K, the first lowest: a pair of bf16, or a quad of bytes.
using Word = uint32_t;

constexpr int kPanel = 32;      // columns in a panel of weights
constexpr int kPlanes = 4;      // a core reads this many streams a third faster than one
constexpr int kPlaneGap = 272;  // words after each plane, so that planes use different cache sets
constexpr int kStep = 32;
constexpr int kDepthUnit = 64;
constexpr int kSuperGroup = 256;

enum class Codes { kBf16, kInt, kFp8, kF16 };
enum class Scales { kF32, kF16, kBf16, kInt8 };
enum class Offsets { kNone, kStored, kZeroPoints };

struct Layout {
  Codes codes = Codes::kBf16;
  int bits = 16;
  int group = 128;
  Scales scales = Scales::kF32;
  Offsets offsets = Offsets::kNone;
  int zero = 0;
  int top_level = 0;  // the highest of `levels`, or 0 if each code is its own level
  uint8_t levels[16] = {};
};

struct Matrix {
  const Word* data;
  int columns;
  int depth;
  Layout layout = {};
  const int32_t* order = nullptr;  // the input for each stored position along K, if they differ
};

static constexpr int divide_up(int a, int b) { return (a + b - 1) / b; }

static constexpr int padded_depth(const Matrix& matrix) {
  return divide_up(matrix.depth, kDepthUnit) * kDepthUnit;
}

static constexpr size_t step_words(const Layout& layout) { return layout.bits * kPanel; }

static constexpr size_t plane_stride(const Matrix& matrix) {
  if (matrix.layout.codes == Codes::kBf16)
    return size_t(matrix.depth) / 2 / kPlanes * matrix.columns + kPlaneGap;
  const size_t steps = size_t(matrix.columns / kPanel) * (padded_depth(matrix) / kStep);
  return (steps + kPlanes - 1) / kPlanes * step_words(matrix.layout) + kPlaneGap;
}

// Where each kind of factor starts among a panel's, and where they end, in bytes.
struct FactorPlaces {
  size_t offsets, super_scales, super_offsets, end;
};

static constexpr int scale_bytes(Scales scales) {
  return scales == Scales::kF32 ? 4 : scales == Scales::kInt8 ? 1 : 2;
}

static constexpr FactorPlaces factor_places(const Matrix& matrix) {
  const Layout& layout = matrix.layout;
  if (layout.codes == Codes::kBf16 || layout.codes == Codes::kF16) return {};
  const size_t groups = divide_up(padded_depth(matrix), layout.group) * kPanel;
  const size_t scales = groups * scale_bytes(layout.scales);
  const size_t supers =
      layout.scales == Scales::kInt8 ? divide_up(matrix.depth, kSuperGroup) * kPanel * 2 : 0;
  const bool stored = layout.offsets == Offsets::kStored;
  const size_t both = scales + (stored ? scales : layout.offsets == Offsets::kNone ? 0 : groups);
  return {scales, both, both + supers, both + supers * (stored ? 2 : 1)};
}

static constexpr size_t matrix_words(const Matrix& matrix) {
  return plane_stride(matrix) * kPlanes + factor_places(matrix).end / 4 * (matrix.columns / kPanel);
}

}  // namespace baton
