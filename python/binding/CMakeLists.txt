find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)

nanobind_add_module(_core NOMINSIZE NB_SUPPRESS_WARNINGS
  arguments.cpp ascend.cpp direct_calls.cpp gpu.cpp module.cpp operators.cpp plans.cpp)
attnkit_use_internals(_core)
target_link_libraries(_core PRIVATE attnkit_with_internals)
attnkit_export_only(_core ${CMAKE_CURRENT_SOURCE_DIR}/exports.map)
if(ATTNKIT_HAS_CUDA)
  target_compile_definitions(_core PRIVATE ATTNKIT_GPU_DEVICE=cuda)
endif()
if(APPLE)
  # A second libomp would end the process, so the module takes PyTorch's where that is installed beside it.
  list(GET OpenMP_CXX_LIBRARIES 0 libomp)
  cmake_path(GET libomp PARENT_PATH libomp_folder)
  execute_process(COMMAND ${CMAKE_OBJDUMP} --macho --dylib-id --no-leading-headers ${libomp}
    OUTPUT_VARIABLE libomp_name OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
  set_target_properties(_core PROPERTIES
    BUILD_WITH_INSTALL_RPATH ON INSTALL_RPATH "@loader_path/../torch/lib;${libomp_folder}")
  add_custom_command(TARGET _core POST_BUILD
    COMMAND ${CMAKE_INSTALL_NAME_TOOL} -change ${libomp_name} @rpath/libomp.dylib $<TARGET_FILE:_core>)
endif()
install(TARGETS _core LIBRARY DESTINATION attnkit COMPONENT python EXCLUDE_FROM_ALL)
