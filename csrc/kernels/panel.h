// Reads the codes and factors of one panel of a matrix that is not bf16.
#pragma once

#include "vec.h"

namespace baton {
namespace {

constexpr int kStepQuads = kStep / 4;
constexpr Word kEachByte = 0x01010101;

// The field of one quad's codes that is `width` bits wide, moved to bit `to` of each byte.
BATON_INLINE Bits field_of(const Word* words, int width, int quad, int to) {
  const Bits word = load<Bits>(words + quad * width / 8 * kPanel);
  if (width == 8) return word;
  const int from = quad * width % 8;
  return (from > to ? word >> (from - to) : word << (to - from)) &
         (((1u << width) - 1) << to) * kEachByte;
}

// One quad of a step's integer codes, a code in each byte.
BATON_INLINE Bits codes_of(const Word* step, int bits, int quad) {
  const int low = bits == 8 ? 8 : bits >= 4 ? 4 : 2;
  const Bits codes = field_of(step, low, quad, 0);
  return bits == low ? codes : codes | field_of(step + low * kPanel, bits - low, quad, low);
}

// One input's f16 or fp8 codes. An fp8 code is read as an f16, which makes it 256 times too small.
BATON_INLINE Vec floats_of(const Word* step, Codes codes, int input, int column) {
  const char* bytes = reinterpret_cast<const char*>(step);
  if (codes == Codes::kF16) return from_f16(load<Halves>(bytes + 2 * (input * kPanel + column)));
  return from_f16(load_signed_halves(bytes + input * kPanel + column) << 7 & 0xbf80);
}

constexpr float kFp8Scale = 256;

// A weight is scale * level - offset.
struct Factors {
  Vec scale, offset;
};

constexpr Factors kNoFactors{Vec{}, Vec{}};

class Panel {
 public:
  BATON_INLINE Panel(const Matrix& matrix, size_t panel)
      : step_words_(step_words(matrix.layout)),
        group_shift_(__builtin_ctz(matrix.layout.group)),
        zero_(float(matrix.layout.zero)),
        data_(matrix.data),
        stride_(plane_stride(matrix)),
        first_step_(panel * (padded_depth(matrix) / kStep)),
        places_(factor_places(matrix)),
        factors_(reinterpret_cast<const char*>(data_ + stride_ * kPlanes) + panel * places_.end) {}

  // The step that holds input `k`.
  BATON_INLINE const Word* step(int k) const {
    const size_t step = first_step_ + unsigned(k) / kStep;
    return data_ + step % kPlanes * stride_ + step / kPlanes * step_words_;
  }

  // The place in the first plane that is level with the step of input `k`.
  BATON_INLINE const Word* first_plane(int k) const {
    return data_ + (first_step_ + unsigned(k) / kStep) / kPlanes * step_words_;
  }

  // The factors for input `k`. The layout's types are passed again, so that they can be constants.
  BATON_INLINE Factors factors(Scales scales, Offsets offsets, int k, int column,
                               Factors supers = kNoFactors) const {
    const size_t group = (k >> group_shift_) * kPanel + column;
    const auto read = [&](size_t start, Vec super) BATON_INLINE_LAMBDA {
      const char* from = factors_ + start + group * scale_bytes(scales);
      if (scales == Scales::kF32) return load(from);
      if (scales == Scales::kF16) return from_f16(load<Halves>(from));
      if (scales == Scales::kBf16) return from_bf16(load<Halves>(from));
      return load_signed(from) * super;
    };
    const Vec scale = read(0, supers.scale), zero = splat(zero_);
    if (offsets == Offsets::kNone) return {scale, scale * zero};
    if (offsets == Offsets::kStored)
      return {scale, fused(scale, zero, read(places_.offsets, supers.offset))};
    return {scale, scale * (zero + load_signed(factors_ + places_.offsets + group))};
  }

  // What int8 factors are multiplied by.
  BATON_INLINE Factors super_factors(Scales scales, Offsets offsets, int k, int column) const {
    if (scales != Scales::kInt8) return kNoFactors;
    const char* from = factors_ + 2 * (unsigned(k) / kSuperGroup * kPanel + column);
    return {
        from_f16(load<Halves>(from + places_.super_scales)),
        offsets == Offsets::kStored ? from_f16(load<Halves>(from + places_.super_offsets)) : Vec{}};
  }

  // Fetches the share of the next panel's factors that `k` is of `depth`, up to `end`.
  BATON_INLINE void prefetch_factors(int k, int end, int depth) const {
    const size_t each = places_.end / (depth / kDepthUnit) + 1;
    for (size_t at = k / kDepthUnit * each; at < end / kDepthUnit * each; at += 64)
      __builtin_prefetch(factors_ + places_.end + at, 0, 2);
  }

  BATON_INLINE size_t stride() const { return stride_; }

 private:
  const size_t step_words_;
  const int group_shift_;
  const float zero_;
  const Word* const data_;
  const size_t stride_, first_step_;
  const FactorPlaces places_;
  const char* const factors_;
};

// One column of any matrix, in fp32 and in the order of its inputs.
void read_column(const Matrix& matrix, int column, float* out) {
  const Layout& layout = matrix.layout;
  const int lane = column % kLanes, first = column % kPanel - lane;
  if (layout.codes == Codes::kBf16) {
    const size_t stride = plane_stride(matrix), words = matrix.depth / 2 / kPlanes;
    const Word* pairs = matrix.data + column / kPanel * words * kPanel + column % kPanel;
    for (size_t word = 0; word < words; ++word, pairs += kPanel)
      for (int plane = 0; plane < kPlanes; ++plane, out += 2) {
        const Word pair = pairs[plane * stride];
        store(out, pair << 16);
        store(out + 1, pair & 0xffff0000u);
      }
    return;
  }
  const Panel panel(matrix, column / kPanel);
  Factors factors{splat(1), {}};
  for (int k = 0; k < matrix.depth; ++k) {
    if (k % kBlock == 0 && layout.codes != Codes::kF16)
      factors = panel.factors(layout.scales, layout.offsets, k, first,
                              panel.super_factors(layout.scales, layout.offsets, k, first));
    float level;
    if (layout.codes == Codes::kInt) {
      const Bits quad = codes_of(panel.step(k) + first, layout.bits, k % kStep / 4);
      const uint8_t code = quad[lane] >> k % 4 * 8;
      level = layout.top_level ? layout.levels[code] : code;
    } else {
      level = floats_of(panel.step(k), layout.codes, k % kStep, first)[lane];
      if (layout.codes == Codes::kFp8) level *= kFp8Scale;
    }
    out[matrix.order ? matrix.order[k] : k] =
        __builtin_fmaf(level, factors.scale[lane], -factors.offset[lane]);
  }
}

}  // namespace
}  // namespace baton
