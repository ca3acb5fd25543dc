find_package(GTest QUIET GLOBAL)
if(NOT GTest_FOUND)
  include(FetchContent)
  set(INSTALL_GTEST OFF)
  FetchContent_Declare(googletest URL https://github.com/google/googletest/archive/refs/tags/v1.15.2.tar.gz)
  FetchContent_MakeAvailable(googletest)
endif()

# The tests link the shared library, as users do. It does not export overlap.cpp, so that is compiled in.
add_executable(attnkit_tests ascend_test.cpp attention_test.cpp merge_test.cpp overlap_test.cpp
  plan_test.cpp training_test.cpp write_test.cpp ${PROJECT_SOURCE_DIR}/src/ops/common/overlap.cpp)
attnkit_use_internals(attnkit_tests)
target_link_libraries(attnkit_tests PRIVATE attnkit GTest::gtest_main)
add_test(NAME cpp COMMAND attnkit_tests)

if(CMAKE_SYSTEM_NAME STREQUAL Linux)
  add_executable(attnkit_thread_tests threads_test.cpp)
  target_link_libraries(attnkit_thread_tests PRIVATE attnkit::attnkit GTest::gtest_main)
  add_test(NAME threads COMMAND attnkit_thread_tests)
  set_tests_properties(threads PROPERTIES ENVIRONMENT OMP_WAIT_POLICY=passive)
endif()

# It sees only the public headers, as a user's program does.
add_executable(attnkit_released_tests released_operators_test.cpp released_types_test.cpp)
target_link_libraries(attnkit_released_tests PRIVATE attnkit::attnkit GTest::gtest_main)
add_test(NAME released_interface COMMAND attnkit_released_tests)

add_executable(attnkit_example ${PROJECT_SOURCE_DIR}/examples/decode.cpp)
target_link_libraries(attnkit_example PRIVATE attnkit::attnkit)
add_test(NAME example COMMAND attnkit_example)
set_tests_properties(example PROPERTIES PASS_REGULAR_EXPRESSION "after 100 tokens: 49.5\n")

add_test(NAME only_the_interface_is_exported
  COMMAND sh ${CMAKE_CURRENT_SOURCE_DIR}/check_exports.sh $<TARGET_FILE:attnkit>)

foreach(isa IN LISTS ATTNKIT_ISAS)
  if(NOT isa MATCHES "^(portable|neon)$")
    add_test(NAME ${isa}_code_stays_in_its_namespace COMMAND_EXPAND_LISTS
      COMMAND sh ${CMAKE_CURRENT_SOURCE_DIR}/check_symbols.sh ${isa} $<TARGET_OBJECTS:attnkit_${isa}>)
  endif()
endforeach()
