// The vector type of the instruction set being compiled. Only this file names an instruction.
//
// The build defines BATON_LANES, and BATON_DOT_BF16 and BATON_DOT_INT8 for a CPU that multiplies
// bf16 pairs and byte quads. Where the compiler's target lacks an instruction, plain code with the
// same result stands in for it.
#pragma once

#if defined(__AVX2__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#include "kernels.h"

#define BATON_INLINE inline __attribute__((always_inline))
// An inner loop is compiled by itself. Specialised for its caller, it gets unrolled and spills.
#ifdef __clang__
#define BATON_APART __attribute__((noinline))
#else
#define BATON_APART __attribute__((noipa))
#endif
#define BATON_UNROLL _Pragma("GCC unroll 16")
#define BATON_ROLLED _Pragma("GCC unroll 1")

// Unnamed, so that the linker never swaps in a copy built for another instruction set.
namespace baton {
namespace {

constexpr int kLanes = BATON_LANES;
constexpr int kBlockVecs = kBlock / kLanes;
#if BATON_LANES == 16 || defined(__aarch64__)
constexpr int kRegisters = 32;
#else
constexpr int kRegisters = 16;
#endif

using Vec = float __attribute__((vector_size(kLanes * 4)));
using Bits = uint32_t __attribute__((vector_size(kLanes * 4)));
using Ints = int32_t __attribute__((vector_size(kLanes * 4)));
using Shorts = uint16_t __attribute__((vector_size(kLanes * 4)));
using Halves = uint16_t __attribute__((vector_size(kLanes * 2)));

template <class T = Vec>
BATON_INLINE T load(const void* from) {
  T value;
  __builtin_memcpy(&value, from, sizeof value);
  return value;
}

template <class T>
BATON_INLINE void store(void* to, T value) {
  __builtin_memcpy(to, &value, sizeof value);
}

template <class T>
constexpr T smaller(T a, T b) {
  return a < b ? a : b;
}

template <class T>
constexpr T larger(T a, T b) {
  return a > b ? a : b;
}

// GCC compares and blends where one side is a constant.
#if BATON_LANES == 16 && defined(__AVX512F__)
BATON_INLINE Vec larger(Vec a, Vec b) { return _mm512_maskz_max_ps(0xffff, a, b); }
#elif BATON_LANES == 8 && defined(__AVX2__)
BATON_INLINE Vec larger(Vec a, Vec b) { return _mm256_max_ps(a, b); }
#endif

BATON_INLINE Vec splat(float value) { return value - Vec{}; }
BATON_INLINE Vec even_of(Bits pairs) { return (Vec)(pairs << 16); }
BATON_INLINE Vec odd_of(Bits pairs) { return (Vec)(pairs & 0xffff0000u); }

// For a loop that has no register to spare for the mask.
BATON_INLINE Vec odd_of_tight(Bits pairs) {
#if BATON_LANES == 8 && defined(__AVX2__)
  static const Bits kMask = 0xffff0000u + Bits{};
  asm("vpand %1, %0, %0" : "+x"(pairs) : "m"(kMask));
  return (Vec)pairs;
#else
  return odd_of(pairs);
#endif
}

// To nearest, ties to even.
BATON_INLINE Vec round_bf16(Vec value) {
  const Bits bits = (Bits)value;
  return odd_of(bits + 0x7fffu + ((bits >> 16) & 1u));
}

// Only for products that are exact, where fusing makes no difference.
BATON_INLINE Vec multiply_add(Vec a, Vec b, Vec sum) {
#if BATON_LANES == 16 && defined(__AVX512F__)
  return _mm512_fmadd_ps(a, b, sum);
#elif BATON_LANES == 8 && defined(__FMA__)
  // Left to choose among the instruction's forms, GCC moves sums between registers and spills them.
  asm("vfmadd231ps %2, %1, %0" : "+x"(sum) : "x"(a), "x"(b));
  return sum;
#elif BATON_LANES == 4 && defined(__aarch64__) && !defined(BATON_PORTABLE)
  return vfmaq_f32(sum, a, b);
#else
  return a * b + sum;
#endif
}

// An Element is how the left side of a product is kept; `put` takes values already rounded.
#ifdef BATON_DOT_BF16
using Element = uint16_t;

BATON_INLINE void put(Element* to, Vec rounded) {
  store(to, __builtin_convertvector((Bits)rounded >> 16, Halves));
}

BATON_INLINE Vec dot_pairs(Bits a, Bits b, Vec sum) {
#ifdef __AVX512BF16__
  return _mm512_dpbf16_ps(sum, (__m512bh)a, (__m512bh)b);
#else
  return multiply_add(even_of(a), even_of(b), multiply_add(odd_of(a), odd_of(b), sum));
#endif
}
#else
using Element = float;

BATON_INLINE void put(Element* to, Vec rounded) { store(to, rounded); }
#endif

// Adds the products of each lane's two signed 16-bit values.
BATON_INLINE Ints dot_shorts(Bits a, Bits b, Ints sum) {
#if BATON_LANES == 16 && defined(__AVX512BW__)
  sum += (Ints)_mm512_madd_epi16((__m512i)a, (__m512i)b);
  asm("" : "+v"(sum));  // integer sums may be regrouped, which would spill them
  return sum;
#elif BATON_LANES == 8 && defined(__AVX2__)
  const Ints products = (Ints)_mm256_madd_epi16((__m256i)a, (__m256i)b);
  asm("vpaddd %1, %0, %0" : "+x"(sum) : "x"(products));
  return sum;
#elif BATON_LANES == 4 && defined(__aarch64__) && !defined(BATON_PORTABLE)
  const int16x8_t x = (int16x8_t)a, y = (int16x8_t)b;
  return sum + vpaddq_s32(vmull_s16(vget_low_s16(x), vget_low_s16(y)), vmull_high_s16(x, y));
#else
  return sum + ((Ints)(a << 16) >> 16) * ((Ints)(b << 16) >> 16) +
         ((Ints)a >> 16) * ((Ints)b >> 16);
#endif
}

// Adds the products of each lane's four bytes: unsigned in `a`, and signed in `b`.
BATON_INLINE Ints dot_quads(Bits a, Bits b, Ints sum) {
#if BATON_LANES == 16 && defined(__AVX512VNNI__)
  asm("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
#elif BATON_LANES == 8 && defined(__AVXVNNI__)
  sum = (Ints)_mm256_dpbusd_avx_epi32((__m256i)sum, (__m256i)a, (__m256i)b);
#else
  for (int shift = 0; shift < 32; shift += 8)
    sum += (Ints)(a >> shift & 0xffu) * ((Ints)(b << (24 - shift)) >> 24);
#endif
  return sum;
}

// 2 ^ x for x up to 127, given the rest of the polynomial for 2 ^ f, highest power first. It is
// exactly 1 at 0, and exactly 0 from -127 down.
template <class... Floats>
BATON_INLINE Vec power_of_two(Vec x, float highest, Floats... others) {
  constexpr float kRounder = 0x1.8p23f + 127;  // the sum's low bits are the biased exponent
  x = larger(x, splat(-127));
  const Vec shifted = x + kRounder;
  const Vec f = x - (shifted - kRounder);
  Vec power = splat(highest);
  ((power = power * f + others), ...);
  return (power * f + 1.0f) * (Vec)((Bits)shifted << 23);
}

// The relative error is below 3e-7. A NaN gives 0.
BATON_INLINE Vec exp2(Vec x) {
  return power_of_two(smaller(splat(127), x), 0.00132647269f, 0.00967151266f, 0.0555073374f,
                      0.240222421f, 0.693146978f);
}

// For a result that is rounded to bf16. The relative error is about 1e-4.
BATON_INLINE Vec rough_exp2(Vec x) {
  return power_of_two(x, 0.0550089286f, 0.24221096f, 0.693282928f);
}

constexpr float kLog2e = 1.44269504f;
constexpr float kInfinity = __builtin_inff();

// Sixteen running sums, added up in the same tree on every instruction set.
struct Sum {
  Vec parts[kBlockVecs] = {};

  BATON_INLINE float total() const {
    using Quad = float __attribute__((vector_size(16)));
    Quad q[4];
    __builtin_memcpy(q, parts, sizeof q);
    const Quad lanes = (q[0] + q[2]) + (q[1] + q[3]);
    return (lanes[0] + lanes[2]) + (lanes[1] + lanes[3]);
  }
};

BATON_INLINE float inverse_rms(const float* values, int count, float epsilon) {
  Sum squares;
  for (int i = 0; i < count; i += kBlock)
    for (int v = 0; v < kBlockVecs; ++v) {
      const Vec x = load(values + i + v * kLanes);
      squares.parts[v] += x * x;
    }
  return 1.0f / __builtin_sqrtf(squares.total() / float(count) + epsilon);
}

// The largest of `count` values, a whole number of blocks.
BATON_INLINE float block_maximum(const float* values, int count) {
  Vec best[kBlockVecs];
  for (int v = 0; v < kBlockVecs; ++v) best[v] = splat(-kInfinity);
  for (int i = 0; i < count; i += kBlock)
    for (int v = 0; v < kBlockVecs; ++v) best[v] = larger(load(values + i + v * kLanes), best[v]);
  for (int v = 1; v < kBlockVecs; ++v) best[0] = larger(best[v], best[0]);
  float result = best[0][0];
  for (int lane = 1; lane < kLanes; ++lane) result = larger<float>(best[0][lane], result);
  return result;
}

}  // namespace
}  // namespace baton
