# The CUDA kernels. Sets ATTNKIT_HAS_CUDA, and with it makes the target attnkit_cuda.

file(GLOB_RECURSE ATTNKIT_CUDA_SOURCES CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/src/cuda/*.cu)

set(ATTNKIT_HAS_CUDA ${ATTNKIT_CUDA})
if(ATTNKIT_CUDA STREQUAL AUTO)
  set(ATTNKIT_HAS_CUDA OFF)
  execute_process(COMMAND nvidia-smi --query-gpu=compute_cap --format=csv,noheader
    OUTPUT_VARIABLE capabilities ERROR_QUIET)
  if(capabilities MATCHES "(^|\n)([89]|[1-9][0-9])\\.[0-9]")
    include(CheckLanguage)
    check_language(CUDA)
    if(CMAKE_CUDA_COMPILER AND NOT CMAKE_CROSSCOMPILING)
      execute_process(COMMAND ${CMAKE_CUDA_COMPILER} --version OUTPUT_VARIABLE nvcc_version)
      if(nvcc_version MATCHES "release ([0-9]+)" AND CMAKE_MATCH_1 GREATER_EQUAL 12)
        set(ATTNKIT_HAS_CUDA ON)
      endif()
    endif()
  endif()
endif()
message(STATUS "attnkit's CUDA kernels: ${ATTNKIT_HAS_CUDA}")
if(NOT ATTNKIT_HAS_CUDA)
  return()
endif()

# Machine code for Ampere, Ada and Hopper, and PTX that a later GPU's driver compiles.
if(NOT CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
  set(CMAKE_CUDA_ARCHITECTURES 80-real 90)
endif()
enable_language(CUDA)
find_package(CUDAToolkit 12 REQUIRED)

add_library(attnkit_cuda OBJECT ${ATTNKIT_CUDA_SOURCES})
target_include_directories(attnkit_cuda PRIVATE ${PROJECT_SOURCE_DIR}/include ${PROJECT_SOURCE_DIR}/src)
set_target_properties(attnkit_cuda PROPERTIES CUDA_STANDARD 20 CUDA_VISIBILITY_PRESET hidden)
# Only the fused multiply-adds that the source spells out: a backward pass has to round scores as its forward did.
target_compile_options(attnkit_cuda PRIVATE --fmad=false --expt-relaxed-constexpr --Werror=cross-execution-space-call)
