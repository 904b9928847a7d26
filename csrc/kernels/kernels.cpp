// Compiled once for each instruction set, which BATON_KERNELS names.
#include "attention.h"
#include "int8.h"
#include "linear.h"
#include "softmax.h"

namespace baton {

extern const Kernels BATON_KERNELS = {
    {kTileRows, tile_bytes, prepare, multiply},
    {kInt8Rows, int8_tile_bytes, prepare_int8, multiply_int8},
    &kAttention<Bf16Kv>,
    &kAttention<Int8Kv>,
    normalise,
    maximum,
    exponentiate,
};

}  // namespace baton
