#include "isa.h"

namespace baton {

extern const Kernels avx512bf16, avx512, avx2, neon, portable;

std::vector<Isa> supported_isas() {
  std::vector<Isa> isas;
#if defined(__x86_64__)
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    if (__builtin_cpu_supports("avx512f")) {
      if (__builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512bf16"))
        isas.push_back({"avx512bf16", &avx512bf16});
      isas.push_back({"avx512", &avx512});
    }
    isas.push_back({"avx2", &avx2});
  }
#elif defined(__aarch64__)
  isas.push_back({"neon", &neon});
#endif
  isas.push_back({"portable", &portable});
  return isas;
}

}  // namespace baton
