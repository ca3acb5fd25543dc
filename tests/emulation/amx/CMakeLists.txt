# attnkit._core once more, with the AMX kernels built against a stand-in for their instructions. On a CPU without
# AVX-512's bf16 instructions, it emulates those too.

include(CheckCXXSourceRuns)
check_cxx_source_runs("int main() { return !__builtin_cpu_supports(\"avx512bf16\"); }" ATTNKIT_HOST_HAS_AVX512_BF16)
if(NOT ATTNKIT_HOST_HAS_AVX512_BF16)
  include(../avx512.cmake)
endif()

get_target_property(sources attnkit_amx SOURCES)
get_target_property(definitions attnkit_amx COMPILE_DEFINITIONS)
add_library(attnkit_amx_stand_in OBJECT ${sources})
attnkit_use_internals(attnkit_amx_stand_in)
target_include_directories(attnkit_amx_stand_in BEFORE PRIVATE .)
target_compile_definitions(attnkit_amx_stand_in PRIVATE ${definitions})
target_compile_options(attnkit_amx_stand_in PRIVATE ${ATTNKIT_KERNEL_FLAGS}
  ${ATTNKIT_AVX512_FLAGS} ${ATTNKIT_AVX512_DOT_FLAGS} ${ATTNKIT_AMX_FLAGS})

# The linker takes from the library only what these objects leave undefined.
find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
nanobind_add_module(amx_stand_in_core NOMINSIZE NOSTRIP NB_SUPPRESS_WARNINGS cpu_features.cpp $<TARGET_OBJECTS:_core>)
attnkit_use_internals(amx_stand_in_core)
target_link_libraries(amx_stand_in_core PRIVATE attnkit_amx_stand_in attnkit_with_internals)
set_target_properties(amx_stand_in_core PROPERTIES OUTPUT_NAME _core)
