# Builds decode.cpp against an installed attnkit:
#   cmake -S examples -B build/example -DCMAKE_PREFIX_PATH=<prefix> && cmake --build build/example

cmake_minimum_required(VERSION 3.24)
project(decode LANGUAGES CXX)

find_package(attnkit 0.1 REQUIRED)
add_executable(decode decode.cpp)
target_link_libraries(decode PRIVATE attnkit::attnkit)
