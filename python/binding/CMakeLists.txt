find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)

nanobind_add_module(_core NOMINSIZE NB_SUPPRESS_WARNINGS
  arguments.cpp ascend.cpp decode.cpp gpu.cpp module.cpp operators.cpp plans.cpp)
attnkit_use_internals(_core)
target_link_libraries(_core PRIVATE attnkit_with_internals)
attnkit_export_only(_core ${CMAKE_CURRENT_SOURCE_DIR}/exports.map)
if(ATTNKIT_HAS_CUDA)
  target_compile_definitions(_core PRIVATE ATTNKIT_GPU_DEVICE=cuda)
endif()
install(TARGETS _core LIBRARY DESTINATION attnkit COMPONENT python EXCLUDE_FROM_ALL)
