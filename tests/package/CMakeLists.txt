# Never built here: this only tells clang-tidy how to compile the example.
add_library(crossdock_example OBJECT EXCLUDE_FROM_ALL ${PROJECT_SOURCE_DIR}/examples/round_trip.cpp)
target_include_directories(crossdock_example PRIVATE ${PROJECT_SOURCE_DIR}/include)

# A sanitised library links only into programs that are built alike.
if(NOT CROSSDOCK_SANITIZE)
  add_test(NAME Package.ExampleRunsAgainstTheInstalledLibrary
    COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/run ${CMAKE_COMMAND} ${PROJECT_BINARY_DIR} ${PROJECT_SOURCE_DIR}/examples
            -G ${CMAKE_GENERATOR} -DCMAKE_CXX_COMPILER=${CMAKE_CXX_COMPILER})
  set_tests_properties(Package.ExampleRunsAgainstTheInstalledLibrary PROPERTIES LABELS package TIMEOUT 300)
endif()
