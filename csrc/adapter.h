// A LoRA adapter's weights, packed for the kernels.
#pragma once

#include <span>
#include <vector>

#include "kernels/kernels.h"
#include "pool.h"
#include "scratch.h"

namespace baton {

// The change to one of the weights that make up a product's matrix.
struct LoraPart {
  const float* a;  // [rank][depth]
  const float* b;  // [outputs][rank]
  int rank, outputs;
  float scale;
  int column;  // of the matrix, where the weight's first block of outputs is
  int leap;    // columns from one of its blocks to the next
};

// The changes to the product of one of a program's operations.
struct LoraParts {
  int depth = 0, columns = 0;
  std::vector<LoraPart> parts = {};
};

class Adapter {
 public:
  // `ops` has an entry for each operation of the program.
  Adapter(std::span<const LoraParts> ops, Pool& pool);

  // Null if the adapter leaves this operation alone.
  const Lora* lora(size_t op) const {
    return op < loras_.size() && loras_[op].rank ? &loras_[op] : nullptr;
  }

 private:
  std::vector<Lora> loras_;
  Scratch memory_;
};

}  // namespace baton
