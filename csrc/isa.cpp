#include "isa.h"

#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

namespace baton {

extern const Kernels avx512bf16, avx512vnni, avx512, avx2vnni, avx2, neondot, neon, portable;

std::vector<Isa> supported_isas() {
  std::vector<Isa> isas;
#if defined(__x86_64__)
  const bool has_avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  const bool has_avx512 =
      has_avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw");
  const bool has_vnni = has_avx512 && __builtin_cpu_supports("avx512vnni");
  // Not every compiler has a name for AVX-VNNI.
  unsigned eax = 0, ebx, ecx, edx;
  __get_cpuid_count(7, 1, &eax, &ebx, &ecx, &edx);

  if (has_vnni && __builtin_cpu_supports("avx512bf16")) isas.push_back({"avx512bf16", &avx512bf16});
  if (has_vnni) isas.push_back({"avx512vnni", &avx512vnni});
  if (has_avx512) isas.push_back({"avx512", &avx512});
  if (has_avx2 && eax & 1 << 4) isas.push_back({"avx2vnni", &avx2vnni});
  if (has_avx2) isas.push_back({"avx2", &avx2});
#elif defined(__aarch64__)
#ifdef __linux__
  if (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) isas.push_back({"neondot", &neondot});
#endif
  isas.push_back({"neon", &neon});
#endif
  isas.push_back({"portable", &portable});
  return isas;
}

}  // namespace baton
