# Builds the AVX-512 kernels for a CPU that has only AVX2, so that their logic is tested there too.

set(ATTNKIT_AVX512_FLAGS ${ATTNKIT_AVX2_FLAGS} -Wno-psabi "SHELL:-include ${CMAKE_CURRENT_LIST_DIR}/avx512.h")
set(ATTNKIT_AVX512_DOT_FLAGS "")
set_source_files_properties(${PROJECT_SOURCE_DIR}/src/cpu/runtime/cpu_features.cpp
  PROPERTIES COMPILE_OPTIONS "-D__builtin_cpu_supports(x)=true")
