cmake_minimum_required(VERSION 3.22)
project(crossdock VERSION 0.1.0 LANGUAGES CXX)

option(CROSSDOCK_BUILD_PROGRAM "Build the crossdock program" ON)
option(CROSSDOCK_BUILD_TESTS "Build the tests" OFF)
option(CROSSDOCK_BUILD_BENCH "Build the MPI baseline and the memory floor" OFF)
option(CROSSDOCK_WERROR "Treat warnings as errors" OFF)
set(CROSSDOCK_SANITIZE "" CACHE STRING "Value for -fsanitize=, such as address,undefined or thread")

if(NOT CMAKE_BUILD_TYPE AND NOT CMAKE_CONFIGURATION_TYPES)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
endif()

include(GNUInstallDirs)
include(cmake/Compiler.cmake)

find_package(Threads REQUIRED)
find_package(fmt REQUIRED)

foreach(layer base plan device node net exchange api)
  add_subdirectory(src/${layer})
endforeach()

if(CROSSDOCK_BUILD_PROGRAM)
  add_subdirectory(src/ops)
  add_subdirectory(cli)
endif()
if(CROSSDOCK_BUILD_BENCH)
  add_subdirectory(bench)
endif()
if(CROSSDOCK_BUILD_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()
