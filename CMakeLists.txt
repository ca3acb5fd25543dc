cmake_minimum_required(VERSION 3.24)
project(attnkit VERSION 0.1.0 LANGUAGES CXX)

option(ATTNKIT_BUILD_PYTHON "Build the Python module" OFF)
option(ATTNKIT_BUILD_TESTS "Build the C++ tests" OFF)
set(ATTNKIT_CUDA AUTO CACHE STRING "Build the CUDA kernels: ON, OFF, or AUTO where there are nvcc and a GPU")
option(ATTNKIT_EMULATE_AVX512 "For tests: run the AVX-512 kernels, slowly, on AVX2" OFF)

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
  src/cpu/shortlist.cpp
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

attnkit_add_kernels(attnkit_portable portable 16)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  attnkit_add_kernels(attnkit_avx2 avx2 32 ${ATTNKIT_AVX2_FLAGS})
  attnkit_add_kernels(attnkit_avx512 avx512 64 ${ATTNKIT_AVX512_FLAGS})
  attnkit_add_kernels(attnkit_avx512bf16 avx512bf16 64
    ${ATTNKIT_AVX512_FLAGS} ${ATTNKIT_DOT_FLAGS} -DATTNKIT_DOT_INSTRUCTIONS)
  set(ATTNKIT_KERNELS attnkit_portable attnkit_avx2 attnkit_avx512 attnkit_avx512bf16)
else()
  set(ATTNKIT_KERNELS attnkit_portable)
endif()
attnkit_add_library(attnkit ${ATTNKIT_KERNELS})
if(ATTNKIT_HAS_CUDA)
  target_sources(attnkit PRIVATE $<TARGET_OBJECTS:attnkit_cuda>)
  target_link_libraries(attnkit PRIVATE CUDA::cudart_static)
endif()
add_library(attnkit::attnkit ALIAS attnkit)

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
