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
#if BATON_LANES == 4 && !defined(BATON_PORTABLE)
#define BATON_NEON
#endif
#endif

#include "kernels.h"

#define BATON_INLINE inline __attribute__((always_inline))
#define BATON_INLINE_LAMBDA __attribute__((always_inline))
// An inner loop is compiled by itself. Specialised for its caller, it gets unrolled and spills.
#ifdef __clang__
#define BATON_APART __attribute__((noinline))
#else
#define BATON_APART __attribute__((noipa))
#endif
// The plain code for some instructions is long, and takes minutes to compile if it is inlined.
#if defined(BATON_NEON) || defined(__AVX2__)
#define BATON_INSTRUCTION BATON_INLINE
#else
#define BATON_INSTRUCTION inline __attribute__((noinline))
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

#ifdef BATON_PORTABLE
constexpr bool kPortable = true;
#else
constexpr bool kPortable = false;
#endif

using Vec = float __attribute__((vector_size(kLanes * 4)));
using Bits = uint32_t __attribute__((vector_size(kLanes * 4)));
using Ints = int32_t __attribute__((vector_size(kLanes * 4)));
using Shorts = uint16_t __attribute__((vector_size(kLanes * 4)));
using SignedShorts = int16_t __attribute__((vector_size(kLanes * 4)));
using Bytes = uint8_t __attribute__((vector_size(kLanes * 4)));
using SignedBytes = int8_t __attribute__((vector_size(kLanes)));
using Quad = float __attribute__((vector_size(16)));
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

// Hides a loop's bound from the compiler, which would unroll the loop.
BATON_INLINE int opaque(int value) {
  asm("" : "+r"(value));
  return value;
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
#elif defined(BATON_NEON)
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

// a * b + sum, rounded once. A CPU without this instruction has to call the C library.
BATON_INSTRUCTION Vec fused(Vec a, Vec b, Vec sum) {
#if BATON_LANES == 16 && defined(__AVX512F__)
  return _mm512_fmadd_ps(a, b, sum);
#elif BATON_LANES == 8 && defined(__FMA__)
  return _mm256_fmadd_ps(a, b, sum);
#elif defined(BATON_NEON)
  return vfmaq_f32(sum, a, b);
#else
  for (int lane = 0; lane < kLanes; ++lane) sum[lane] = __builtin_fmaf(a[lane], b[lane], sum[lane]);
  return sum;
#endif
}

BATON_INLINE Vec from_bf16(Halves halves) {
#if BATON_LANES == 8 && defined(__AVX2__)
  return (Vec)((Bits)_mm256_cvtepu16_epi32((__m128i)halves) << 16);
#else
  return (Vec)(__builtin_convertvector(halves, Bits) << 16);
#endif
}

BATON_INSTRUCTION Vec from_f16(Halves halves) {
#if BATON_LANES == 16 && defined(__AVX512F__)
  return _mm512_maskz_cvtph_ps(0xffff, (__m256i)halves);
#elif BATON_LANES == 8 && defined(__F16C__)
  return _mm256_cvtph_ps((__m128i)halves);
#elif defined(BATON_NEON)
  return vcvt_f32_f16((float16x4_t)halves);
#else
  const Bits bits = __builtin_convertvector(halves, Bits), size = bits & 0x7fff;
  const Bits tiny = (Bits)(__builtin_convertvector((Ints)size, Vec) * 0x1p-24f);
  const Bits normal = (size << 13) + (112 << 23), endless = size << 13 | 0x7f800000;
  return (Vec)((size < 0x400 ? tiny : size < 0x7c00 ? normal : endless) | (bits ^ size) << 16);
#endif
}

// A signed byte for each lane.
BATON_INLINE Halves load_signed_halves(const void* from) {
#if BATON_LANES == 8 && defined(__AVX2__)
  return (Halves)_mm_cvtepi8_epi16(_mm_loadl_epi64(static_cast<const __m128i*>(from)));
#else
  return __builtin_convertvector(load<SignedBytes>(from), Halves);
#endif
}

BATON_INLINE Vec load_signed(const void* from) {
#if BATON_LANES == 16 && defined(__AVX512F__)
  const Ints values = (Ints)_mm512_maskz_cvtepi8_epi32(0xffff, load<__m128i>(from));
#elif BATON_LANES == 8 && defined(__AVX2__)
  const Ints values =
      (Ints)_mm256_cvtepi8_epi32(_mm_loadl_epi64(static_cast<const __m128i*>(from)));
#else
  const Ints values = (Ints)from_bf16(load_signed_halves(from)) >> 16;
#endif
  return __builtin_convertvector(values, Vec);
}

// Sixteen bytes, repeated to fill a vector.
BATON_INLINE Bits lookup_table(const uint8_t* bytes) {
  Bits table;
  for (int lane = 0; lane < kLanes; ++lane) table[lane] = load<Word>(bytes + lane % 4 * 4);
  return table;
}

// Replaces each byte, which is below 16, with its entry in the table.
BATON_INSTRUCTION Bits look_up(Bits table, Bits indices) {
#if BATON_LANES == 16 && defined(__AVX512BW__)
  return (Bits)_mm512_shuffle_epi8((__m512i)table, (__m512i)indices);
#elif BATON_LANES == 8 && defined(__AVX2__)
  return (Bits)_mm256_shuffle_epi8((__m256i)table, (__m256i)indices);
#elif defined(BATON_NEON)
  return (Bits)vqtbl1q_u8((uint8x16_t)table, (uint8x16_t)indices);
#else
  Bytes bytes = (Bytes)indices;
  for (int i = 0; i < 4 * kLanes; ++i) bytes[i] = ((Bytes)table)[bytes[i]];
  return (Bits)bytes;
#endif
}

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
#elif defined(BATON_NEON)
  const int16x8_t x = (int16x8_t)a, y = (int16x8_t)b;
  return sum + vpaddq_s32(vmull_s16(vget_low_s16(x), vget_low_s16(y)), vmull_high_s16(x, y));
#else
  return sum + ((Ints)(a << 16) >> 16) * ((Ints)(b << 16) >> 16) +
         ((Ints)a >> 16) * ((Ints)b >> 16);
#endif
}

// `dot_quads` multiplies each lane's four bytes, unsigned in `a` and signed in `b`, and adds the
// products to a partial sum. `widen` turns that into a 32-bit integer, times a factor.
#ifdef BATON_DOT_INT8
constexpr bool kHasDot = true;

BATON_INSTRUCTION Bits dot_quads(Bits a, Bits b, Bits sum = Bits{}) {
#if BATON_LANES == 16 && defined(__AVX512VNNI__)
  asm("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
#elif BATON_LANES == 8 && defined(__AVXVNNI__)
  sum = (Bits)_mm256_dpbusd_avx_epi32((__m256i)sum, (__m256i)a, (__m256i)b);
#elif defined(BATON_NEON)
  sum = (Bits)vdotq_s32((int32x4_t)sum, (int8x16_t)a, (int8x16_t)b);
#else
  for (int shift = 0; shift < 32; shift += 8)
    sum += (a >> shift & 0xffu) * (Bits)((Ints)(b << (24 - shift)) >> 24);
#endif
  return sum;
}

BATON_INLINE Ints widen(Bits sum, int) { return (Ints)sum; }
#else
constexpr bool kHasDot = false;  // so a lane's partial sum is two signed 16-bit ones

BATON_INLINE Bits dot_quads(Bits a, Bits b) {
#if BATON_LANES == 16 && defined(__AVX512BW__)
  return (Bits)_mm512_maddubs_epi16((__m512i)a, (__m512i)b);
#elif BATON_LANES == 8 && defined(__AVX2__)
  return (Bits)_mm256_maddubs_epi16((__m256i)a, (__m256i)b);
#else
  const Shorts x = (Shorts)a, y = (Shorts)b;
  return (Bits)((x & 0xff) * (Shorts)((SignedShorts)(y << 8) >> 8) +
                (x >> 8) * (Shorts)((SignedShorts)y >> 8));
#endif
}

BATON_INLINE Bits dot_quads(Bits a, Bits b, Bits sum) {
#if BATON_LANES == 16 && defined(__AVX512BW__) || BATON_LANES == 8 && defined(__AVX2__)
  // Left to itself, GCC regroups the sums and spills them.
  asm("vpaddw %1, %0, %0" : "+v"(sum) : "v"(dot_quads(a, b)));
  return sum;
#else
  return (Bits)((Shorts)sum + (Shorts)dot_quads(a, b));
#endif
}

BATON_INLINE Ints widen(Bits sum, int factor) {
#if BATON_LANES == 16 && defined(__AVX512BW__)
  return (Ints)_mm512_madd_epi16((__m512i)sum, _mm512_set1_epi16(factor));
#elif BATON_LANES == 8 && defined(__AVX2__)
  return (Ints)_mm256_madd_epi16((__m256i)sum, _mm256_set1_epi16(factor));
#else
  return (((Ints)(sum << 16) >> 16) + ((Ints)sum >> 16)) * factor;
#endif
}
#endif

// Arm's dot product takes `a` as signed too, so its caller subtracts this from each byte.
#if defined(BATON_DOT_INT8) && defined(BATON_NEON)
constexpr int kDotBias = 128;
#else
constexpr int kDotBias = 0;
#endif

// Combines a vector's lanes into one, in an order that depends on the instruction set.
template <class Combine>
BATON_INLINE float across_lanes(Vec values, const Combine& combine) {
  Quad quads[kLanes / 4];
  __builtin_memcpy(quads, &values, sizeof values);
  for (int i = 1; i < kLanes / 4; ++i) quads[0] = combine(quads[0], quads[i]);
  const Quad q = quads[0], pairs = combine(q, Quad{q[2], q[3], q[0], q[1]});
  return combine(pairs[0], pairs[1]);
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
  return across_lanes(best[0], [](auto a, auto b) { return larger(a, b); });
}

}  // namespace
}  // namespace baton
