// The kernels of one instruction set, and the values they work on.
//
// Rules that keep a token's bits independent of its company and of the CPU:
//  - Every output has one fp32 accumulator, which walks K in pairs: the odd element, then the even
//    one. That is the order of vdpbf16ps. Tiles and threads split rows and columns, never K.
//  - Both factors of a product are bf16, so it is exact and a fused multiply-add changes nothing.
//  - All other arithmetic is unfused, and sums run in 16 lanes whatever the vector width.
//  - Denormals are flushed to zero, as vdpbf16ps does.
//
// Each function here does one item of work on the calling thread. program.cpp shares items out.
#pragma once

#include <cstddef>
#include <cstdint>

namespace baton {

// Values that are neighbours along K, the first lowest: a pair of bf16, or a quad of bytes.
using Word = uint32_t;

constexpr int kBlock = 16;      // every width is a multiple of this
constexpr int kPanel = 32;      // columns in a panel of weights
constexpr int kPlanes = 4;      // a core reads this many streams a third faster than one
constexpr int kPlaneGap = 272;  // words after each plane, so that planes use different cache sets
constexpr int kGroup = 64;      // 8-bit values that share a scale

static constexpr int int8_groups(int depth) { return (depth + kGroup - 1) / kGroup; }

// Weights as [word % kPlanes][column / kPanel][word / kPlanes][column % kPanel], so that one walk
// along K reads several streams. In bf16, a column's words are its pairs. In int8 they are quads,
// every value with 128 added, and the planes are followed by the fp32 scales, as
// [column / kPanel][group][column % kPanel].
struct Matrix {
  const Word* data;
  int columns;
  int depth;
  bool int8;
};

// A column's words in one plane.
static constexpr size_t plane_words(const Matrix& matrix) {
  return (matrix.int8 ? int8_groups(matrix.depth) * kGroup / 4 : matrix.depth / 2) / kPlanes;
}

static constexpr size_t plane_stride(const Matrix& matrix) {
  return plane_words(matrix) * matrix.columns + kPlaneGap;
}

static constexpr size_t matrix_words(const Matrix& matrix) {
  const size_t scales = matrix.int8 ? int8_groups(matrix.depth) : 0;
  return plane_stride(matrix) * kPlanes + scales * matrix.columns;
}

static constexpr const Word* scales_of(const Matrix& matrix, size_t panel) {
  return matrix.data + plane_stride(matrix) * kPlanes + panel * int8_groups(matrix.depth) * kPanel;
}

enum class Ending {
  kStore,   // out = product
  kAdd,     // out += product
  kSwiglu,  // a panel holds 16 gate columns and then 16 up columns; out = silu(gate) * up
};

struct Linear {
  Matrix weights;
  Ending ending;
  const float* norm;  // RMSNorm weights to apply to the input first, or null
  float epsilon;
  const float* in;  // [row][weights.depth]
  void* operand;    // the input, rounded and tiled by `prepare`
  float* out;
  int out_width;
  const float* bias;  // added to the product's columns, or null
};

struct LinearKernels {
  int tile_rows;
  size_t (*tile_bytes)(int depth);  // of the operand
  void (*prepare)(const Linear&, int row);
  // `row` starts a tile.
  void (*multiply)(const Linear&, int row, int rows, int panel);
};

struct AttentionKernels;  // in attention_op.h

struct Kernels {
  LinearKernels bf16, int8;
  const AttentionKernels *bf16_kv, *int8_kv;
  // RMSNorm of one row.
  void (*normalise)(const float* in, const float* norm, int count, float epsilon, float* out);
  float (*maximum)(const float* values, int count);
  // out = 2 ^ ((values - shift) * scale), padded to a block; returns the sum.
  float (*exponentiate)(const float* values, int count, float shift, float scale, float* out);
};

}  // namespace baton
