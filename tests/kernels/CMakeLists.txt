# The AVX-512 kernels' source with plain code in place of their instructions, so that their tiling
# is checked on every CPU.
add_kernels(avx512_emulated 16 -O1)
add_kernels(avx512bf16_emulated 16 -O1 -DBATON_DOT_BF16 -DBATON_DOT_INT8)

add_executable(compare compare.cpp)
target_link_libraries(compare PRIVATE core)
