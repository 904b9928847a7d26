// Compiled once for each instruction set, which BATON_KERNELS names.
#include "attention.h"
#include "delta_net.h"
#include "linear.h"
#include "linear_float.h"
#include "linear_int.h"
#include "softmax.h"

namespace baton {

extern const Kernels BATON_KERNELS = {
    {tiling, prepare, multiply},
    {int_tiling, prepare_int, multiply_int},
    {float_tiling, prepare_float, multiply_float},
    shrink,
    read_column,
    &kAttention<Bf16Kv>,
    &kAttention<Int8Kv>,
    delta_net,
    gate,
    softcap,
    normalise,
    layer_norm,
    maximum,
    exponentiate,
};

}  // namespace baton
