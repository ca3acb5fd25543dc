cmake_minimum_required(VERSION 3.24)
project(attnkit VERSION 0.1.0 LANGUAGES CXX)

option(ATTNKIT_BUILD_PYTHON "Build the Python module" OFF)
option(ATTNKIT_BUILD_TESTS "Build the C++ tests" OFF)
set(ATTNKIT_CUDA AUTO CACHE STRING "Build the CUDA kernels: ON, OFF, or AUTO where there are nvcc and a GPU")
option(ATTNKIT_EMULATE_AVX512 "For tests: run the AVX-512 kernels, slowly, on AVX2" OFF)
set(ATTNKIT_SANITIZE "" CACHE STRING "For tests: the instruction sets to build with AddressSanitizer and UBSan")

if(PROJECT_IS_TOP_LEVEL AND NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)

find_package(OpenMP REQUIRED)
include(cmake/kernels.cmake)
include(cmake/cuda.cmake)
if(ATTNKIT_EMULATE_AVX512)
  include(tests/emulation/avx512.cmake)
endif()
if(ATTNKIT_SANITIZE)
  include(tests/sanitizers.cmake)
endif()

add_library(attnkit_common OBJECT
  src/ascend/cann.cpp
  src/ascend/floyd_attention.cpp
  src/ascend/lightning_indexer.cpp
  src/ascend/paged_attention.cpp
  src/ascend/reshape_and_cache.cpp
  src/ascend/ring_attention_update.cpp
  src/ascend/rope_quant_kvcache.cpp
  src/ascend/rules.cpp
  src/core/plan.cpp
  src/core/tensor.cpp
  src/cpu/executor.cpp
  src/cpu/machine_limits.cpp
  src/cpu/operators.cpp
  src/cpu/platform.cpp
  src/cpu/shortlist.cpp
  src/cpu/workspace.cpp
  src/ops/attention_schedule.cpp
  src/ops/cache_check.cpp
  src/ops/cache_write.cpp
  src/ops/checker.cpp
  src/ops/compress_kv_cache.cpp
  src/ops/dense_attention.cpp
  src/ops/floyd_attention.cpp
  src/ops/floyd_schedule.cpp
  src/ops/lightning_indexer.cpp
  src/ops/merge_attention.cpp
  src/ops/overlap.cpp
  src/ops/paged_attention.cpp
  src/ops/score_rule.cpp
  src/ops/sparse_attention.cpp
  src/ops/tiled_schedule.cpp
  src/ops/views.cpp
  src/ops/write_kv_cache.cpp)
attnkit_use_internals(attnkit_common)
set_property(SOURCE src/cpu/platform.cpp PROPERTY COMPILE_DEFINITIONS ATTNKIT_VERSION="${PROJECT_VERSION}")

attnkit_add_kernels(portable portable.h 16)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  attnkit_add_kernels(avx2 avx2.h 32 ${ATTNKIT_AVX2_FLAGS})
  attnkit_add_kernels(avx512 avx512.h 64 ${ATTNKIT_AVX512_FLAGS})
  attnkit_add_kernels(avx512bf16 avx512.h 64 ${ATTNKIT_AVX512_FLAGS} ${ATTNKIT_AVX512_DOT_FLAGS} -DATTNKIT_BF16_DOT)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  attnkit_add_kernels(neon neon.h 16)
  attnkit_add_kernels(neondot neon.h 16 -march=armv8.2-a+dotprod -DATTNKIT_BYTE_DOT)
  attnkit_add_kernels(neonbf16 neon.h 16 -march=armv8.2-a+dotprod+bf16 -DATTNKIT_BYTE_DOT -DATTNKIT_BF16_DOT)
endif()
include(cmake/library.cmake)

if(ATTNKIT_BUILD_PYTHON)
  add_subdirectory(python/binding)
endif()
if(ATTNKIT_BUILD_TESTS)
  enable_testing()
  add_subdirectory(tests/cpp)
  # The stand-in switches stacks in x86-64 assembly, and sets GCC's sanitizer options.
  if(NOT ATTNKIT_HAS_CUDA AND NOT ATTNKIT_EMULATE_AVX512 AND CMAKE_CXX_COMPILER_ID STREQUAL GNU
      AND CMAKE_SYSTEM_PROCESSOR STREQUAL x86_64)
    add_subdirectory(tests/cuda)
  endif()
endif()
