// The kernels of one instruction set, and the values they work on.
//
// Rules that keep a token's bits independent of its company and of the CPU:
//  - Every output has one fp32 accumulator, which walks K in pairs: the odd element, then the even
//    one. That is the order of vdpbf16ps. Tiles and threads split rows and columns, never K.
//  - Both factors of a product are bf16, so it is exact and a fused multiply-add changes nothing.
//  - Quantized weights have their own fixed orders, in linear_int.h and linear_float.h.
//  - All other arithmetic is unfused unless it says `fused`, and sums run in 16 lanes whatever the
//    vector width.
//  - Denormals are flushed to zero, as vdpbf16ps does.
//
// Each function here does one item of work on the calling thread. program.cpp shares items out.
#pragma once

#include "matrix.h"

namespace baton {

constexpr int kBlock = 16;  // every width is a multiple of this

// How a gate and a value are combined. backends/ops.py has the formulas.
enum class Activation { kSilu, kGelu, kSigmoid, kClamped, kGeluErf };

enum class Ending {
  kStore,      // out = product
  kAdd,        // out += product
  kGated,      // out holds gates, which are combined with the product
  kGlu,        // a panel holds 16 columns of gates and then 16 of values, which are combined
  kActivated,  // out = the activation of the product
};

// A matrix, and what is done with its product.
struct Product {
  Matrix weights;
  Ending ending;
  const float* bias = nullptr;  // added to the product's columns
  Activation activation = Activation::kSilu;
};

constexpr int kRankUnit = 8;

// An adapter's change to one matrix, in bf16. Each of the weights that make up the matrix, and that
// the adapter changes, has a run of `rank` columns in Ax.
struct Lora {
  int rank = 0;   // the highest of those weights', in whole kRankUnits; zeros pad the rest
  int inner = 0;  // columns of Ax, padded to a block
  const Word* a = nullptr;  // [panel][depth / 2][column]; the last panel may be a single block
  const float* scales = nullptr;    // for each column of Ax
  const Word* b = nullptr;          // [panel][rank / 2][column]
  const int32_t* starts = nullptr;  // of the run for each block of columns, or -1 for none
};

struct LoraRow {
  const Lora* lora = nullptr;  // null if the row's product stays as it is
  void* inner = nullptr;       // its Ax, which `shrink` writes; room for `lora->inner` floats
};

// A product for one step's rows.
struct Linear : Product {
  const float* norm;  // RMSNorm weights to apply to the input first, or null
  float epsilon;
  const float* in;       // [row][weights.depth]
  const int32_t* picks;  // the row of `in` for each row, or null if they are the same
  int rows;
  float* out;
  int out_stride;
  int out_width;
  void* operand = nullptr;         // the input, rounded and tiled by `prepare`
  const LoraRow* loras = nullptr;  // for each row, or null if none has an adapter
};

struct Tiling {
  int rows;        // in a tile
  size_t bytes;    // of a tile in the operand
  int item_tiles;  // the most that one call of `multiply` takes
};

struct LinearKernels {
  Tiling (*tiling)(const Matrix&);
  void (*prepare)(const Linear&, int row);
  // `row` starts a tile.
  void (*multiply)(const Linear&, int row, int rows, int panel);
};

struct AttentionKernels;  // in attention_op.h

// The shape and the small weights of a gated DeltaNet layer.
struct DeltaNet {
  int key_heads, value_heads, key_dim, value_dim, conv_width;
  const float* conv[3];  // for queries, keys and values, each [token][channel]
  const float *log_rates, *step_biases;
};

// Consecutive tokens of one sequence. The inputs are overwritten.
struct DeltaRows {
  int count;
  float* qkv;            // [row][qkv_width]
  float *betas, *steps;  // [row][gates_width]
  int qkv_width, gates_width;
  float* out;  // [row][value head][value dim]
};

struct Kernels {
  LinearKernels bf16, integers, floats;
  // Ax for `count` rows that have the same adapter. They and `scratch` are at most one bf16 tile.
  void (*shrink)(const Linear&, const int32_t* rows, int count, void* scratch);
  // One column of a matrix, in fp32.
  void (*read_column)(const Matrix&, int column, float* out);
  const AttentionKernels *bf16_kv, *int8_kv;
  // `state` is one key head's in one layer, as protocol/page_layout.py describes it.
  void (*delta_net)(const DeltaNet&, const DeltaRows&, int key_head, float* state);
  // With `single`, all the values have the first gate.
  void (*gate)(Activation, const float* gates, bool single, float* values, int count);
  void (*softcap)(float* values, int count, float cap);
  // RMSNorm of one row. `norm` may be null.
  void (*normalise)(const float* in, const float* norm, int count, float epsilon, float* out);
  // LayerNorm of one row. `bias` may be null.
  void (*layer_norm)(const float* in, const float* scale, const float* bias, int count,
                     float epsilon, float* out);
  float (*maximum)(const float* values, int count);
  // out = 2 ^ ((values - shift) * scale), padded to a block; returns the sum.
  float (*exponentiate)(const float* values, int count, float shift, float scale, float* out);
};

}  // namespace baton
