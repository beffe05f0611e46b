# A project of its own, built against an installed Crossdock:
#   cmake --install build --prefix PREFIX
#   cmake -S examples -B build-examples -DCMAKE_PREFIX_PATH=PREFIX && cmake --build build-examples
cmake_minimum_required(VERSION 3.22)
project(crossdock_examples LANGUAGES CXX)

find_package(crossdock 0.1 REQUIRED)

add_executable(round_trip round_trip.cpp)
target_link_libraries(round_trip PRIVATE crossdock::crossdock)
