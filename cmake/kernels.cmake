# The kernels are one set of sources, compiled once per instruction set and chosen at run time.

set(ATTNKIT_AVX2_FLAGS -mavx2 -mfma -mf16c)
set(ATTNKIT_AVX512_FLAGS
  ${ATTNKIT_AVX2_FLAGS} -mavx512f -mavx512bw -mavx512dq -mavx512vl -mprefer-vector-width=512)
set(ATTNKIT_AVX512_DOT_FLAGS -mavx512bf16 -mavx512vnni)
set(ATTNKIT_AMX_FLAGS -DATTNKIT_BF16_DOT [[-DATTNKIT_MATRIX_UNIT="cpu/kernels/matrix/amx_unit.h"]])
# Optimised in every build type, so that inline functions shared with the rest of the library are inlined: the linker
# might keep an out-of-line AVX-512 copy for all callers. A test checks for those.
set(ATTNKIT_KERNEL_FLAGS -O2
  # GCC 12 warns of the undefined operands inside its own intrinsics.
  $<$<CXX_COMPILER_ID:GNU>:-Wno-maybe-uninitialized> $<$<CXX_COMPILER_ID:GNU>:-Wno-uninitialized>)

function(attnkit_use_internals target)
  target_include_directories(${target} PRIVATE ${PROJECT_SOURCE_DIR}/include ${PROJECT_SOURCE_DIR}/src)
  target_link_libraries(${target} PRIVATE OpenMP::OpenMP_CXX)
  # Only the fused multiply-adds that the source spells out: bits must not depend on what gets inlined.
  target_compile_options(${target} PRIVATE -Wall -Wextra -ffp-contract=off -fno-math-errno)
  # A switch over formats or score edits has no default, so a new one fails to build until each switch has it.
  target_compile_options(${target} PRIVATE -Werror=switch)
endfunction()

# attnkit_add_kernels(<namespace> <header in src/cpu/simd> <vector bytes> <compiler flags>...)
# Makes the target attnkit_<namespace>, and appends the namespace to ATTNKIT_ISAS.
function(attnkit_add_kernels isa header vector_bytes)
  set(target attnkit_${isa})
  set(ATTNKIT_ISAS ${ATTNKIT_ISAS} ${isa} PARENT_SCOPE)
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/src/cpu/kernels/*.cpp)
  if(NOT ARGN MATCHES ATTNKIT_MATRIX_UNIT)
    list(FILTER sources EXCLUDE REGEX /kernels/matrix/[^/]*$)
  endif()
  add_library(${target} OBJECT ${sources})
  attnkit_use_internals(${target})
  target_compile_definitions(${target} PRIVATE ATTNKIT_ISA=${isa} ATTNKIT_VECTOR_BYTES=${vector_bytes}
    ATTNKIT_SIMD_HEADER="cpu/simd/${header}")
  target_compile_options(${target} PRIVATE ${ATTNKIT_KERNEL_FLAGS} ${ARGN})
endfunction()
