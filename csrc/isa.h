// Which kernels this CPU can run.
#pragma once

#include <string>
#include <vector>

#include "kernels/kernels.h"

namespace baton {

struct Isa {
  std::string name;
  const Kernels* kernels;
};

// Fastest first.
std::vector<Isa> supported_isas();

}  // namespace baton
