// Compiled once for each instruction set, which BATON_KERNELS names.
#include "attention.h"
#include "linear.h"
#include "softmax.h"

namespace baton {

static_assert(kMaxQueries % kTileRows == 0);

extern const Kernels BATON_KERNELS = {
    kTileRows, sizeof(Element), prepare, multiply, write_kv, attend, maximum, exponentiate,
};

}  // namespace baton
