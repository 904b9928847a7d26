# The AVX-512 kernels' source with plain code in place of their instructions, so that their tiling
# is checked on every x86 CPU.
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  add_kernels(avx512_emulated 16 -O1)
  add_kernels(avx512bf16_emulated 16 -O1 -DBATON_DOT_BF16 -DBATON_DOT_INT8)
endif()

add_executable(compare compare.cpp)
target_link_libraries(compare PRIVATE core)
