# Links the objects into attnkit::attnkit, and installs that as a package for find_package(attnkit).

include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

function(attnkit_add_library target type)
  add_library(${target} ${type})
  foreach(part common ${ATTNKIT_ISAS})
    target_sources(${target} PRIVATE $<TARGET_OBJECTS:attnkit_${part}>)
  endforeach()
  target_link_libraries(${target} PRIVATE OpenMP::OpenMP_CXX)
  if(ATTNKIT_HAS_CUDA)
    target_sources(${target} PRIVATE $<TARGET_OBJECTS:attnkit_cuda>)
    target_link_libraries(${target} PRIVATE CUDA::cudart_static)
  endif()
  target_compile_features(${target} PUBLIC cxx_std_20)
  target_include_directories(${target} INTERFACE
    $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include> $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
endfunction()

# Hidden visibility does not cover the standard library's templates.
function(attnkit_export_only target map)
  if(CMAKE_SYSTEM_NAME STREQUAL Linux)
    target_link_options(${target} PRIVATE LINKER:--version-script=${map})
    set_property(TARGET ${target} APPEND PROPERTY LINK_DEPENDS ${map})
  endif()
endfunction()

# For the binding, and the stand-in for a GPU.
attnkit_add_library(attnkit_with_internals STATIC)
set_target_properties(attnkit_with_internals PROPERTIES EXCLUDE_FROM_ALL ON)

attnkit_add_library(attnkit SHARED)
attnkit_export_only(attnkit ${CMAKE_CURRENT_LIST_DIR}/exports.map)
# An operator's struct may gain members in any minor version.
set_target_properties(attnkit PROPERTIES
  VERSION ${PROJECT_VERSION} SOVERSION ${PROJECT_VERSION_MAJOR}.${PROJECT_VERSION_MINOR})
add_library(attnkit::attnkit ALIAS attnkit)

set(package_folder ${CMAKE_INSTALL_LIBDIR}/cmake/attnkit)
install(TARGETS attnkit EXPORT attnkit)
install(DIRECTORY ${PROJECT_SOURCE_DIR}/include/ TYPE INCLUDE)
install(EXPORT attnkit NAMESPACE attnkit:: FILE attnkit-config.cmake DESTINATION ${package_folder})
write_basic_package_version_file(attnkit-config-version.cmake COMPATIBILITY AnyNewerVersion)
install(FILES ${PROJECT_BINARY_DIR}/attnkit-config-version.cmake DESTINATION ${package_folder})
