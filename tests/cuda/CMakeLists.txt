# The CUDA kernels, compiled for the host against a stand-in for the GPU and run under sanitizers.

add_library(attnkit_stand_in OBJECT stand_in/block.cpp stand_in/instructions.cpp stand_in/runtime.cpp)
attnkit_use_internals(attnkit_stand_in)
target_include_directories(attnkit_stand_in BEFORE PRIVATE stand_in)
target_compile_options(attnkit_stand_in PRIVATE ${ATTNKIT_AVX2_FLAGS})

# The sanitizer is not told when a fiber changes stacks, so it leaves the stacks alone.
set(sanitizers -fsanitize=address,alignment,bounds -fno-sanitize-recover=all)
add_library(attnkit_cuda_on_host OBJECT ${ATTNKIT_CUDA_SOURCES})
set_source_files_properties(${ATTNKIT_CUDA_SOURCES} PROPERTIES LANGUAGE CXX)
attnkit_use_internals(attnkit_cuda_on_host)
target_include_directories(attnkit_cuda_on_host BEFORE PRIVATE stand_in)
target_compile_options(attnkit_cuda_on_host PRIVATE ${sanitizers} --param=asan-stack=0 -O1 -g1 -mfma
  -fno-strict-aliasing -Wno-unknown-pragmas)

function(attnkit_run_on_stand_in target)
  attnkit_use_internals(${target})
  target_include_directories(${target} BEFORE PRIVATE stand_in)
  target_link_libraries(${target} PRIVATE attnkit_cuda_on_host attnkit_stand_in attnkit_with_internals)
  target_link_options(${target} PRIVATE ${sanitizers})
endfunction()

add_executable(attnkit_cuda_tests interface_test.cpp stand_in_test.cpp)
attnkit_run_on_stand_in(attnkit_cuda_tests)
target_link_libraries(attnkit_cuda_tests PRIVATE GTest::gtest_main)
add_test(NAME cuda_on_host COMMAND attnkit_cuda_tests)

# attnkit._core, in which a CPU tensor stands for a GPU's.
if(TARGET _core)
  find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
  nanobind_add_module(stand_in_core NOMINSIZE NOSTRIP NB_SUPPRESS_WARNINGS ${PROJECT_SOURCE_DIR}/python/binding/gpu.cpp
    "$<FILTER:$<TARGET_OBJECTS:_core>,EXCLUDE,/gpu\\.cpp>")
  attnkit_run_on_stand_in(stand_in_core)
  target_compile_definitions(stand_in_core PRIVATE ATTNKIT_GPU_DEVICE=cpu)
  set_target_properties(stand_in_core PROPERTIES OUTPUT_NAME _core)
endif()
