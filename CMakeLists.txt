cmake_minimum_required(VERSION 3.18)
project(baton LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)

# Contraction would make a result depend on how the compiler happened to shape each loop.
add_compile_options(-ffp-contract=off -fno-math-errno)
set(warnings -Wall -Wextra -Wno-psabi)

find_package(Threads REQUIRED)
add_library(core STATIC csrc/adapter.cpp csrc/isa.cpp csrc/pool.cpp csrc/program.cpp
                        csrc/program_attention.cpp csrc/program_linear.cpp
                        csrc/program_recurrent.cpp csrc/sample.cpp)
target_compile_options(core PRIVATE ${warnings})
target_include_directories(core PUBLIC csrc)
target_link_libraries(core PUBLIC Threads::Threads)

# The same source, once for each instruction set. Further arguments are compiler flags.
function(add_kernels name lanes)
  add_library(${name} OBJECT ${PROJECT_SOURCE_DIR}/csrc/kernels/kernels.cpp)
  target_compile_definitions(${name} PRIVATE BATON_KERNELS=${name} BATON_LANES=${lanes})
  target_compile_options(${name} PRIVATE ${warnings} ${ARGN})
  target_sources(core PRIVATE $<TARGET_OBJECTS:${name}>)
endfunction()

add_kernels(portable 4 -DBATON_PORTABLE)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  add_kernels(avx2 8 -mavx2 -mfma -mf16c)
  add_kernels(avx2vnni 8 -mavx2 -mfma -mf16c -mavxvnni -DBATON_DOT_INT8)
  set(wide -mavx512f -mavx512bw -mfma)
  add_kernels(avx512 16 ${wide})
  add_kernels(avx512vnni 16 ${wide} -mavx512vnni -DBATON_DOT_INT8)
  add_kernels(avx512bf16 16 ${wide} -mavx512vnni -mavx512bf16 -DBATON_DOT_INT8 -DBATON_DOT_BF16)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  add_kernels(neon 4)
  add_kernels(neondot 4 -march=armv8.2-a+dotprod -DBATON_DOT_INT8)
endif()

if(SKBUILD)
  find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
  find_package(nanobind CONFIG REQUIRED)
  nanobind_add_module(_native NB_STATIC NOSTRIP csrc/bindings.cpp)
  target_link_libraries(_native PRIVATE core)
  install(TARGETS _native LIBRARY DESTINATION baton)
else()
  add_subdirectory(tests/kernels)
endif()
