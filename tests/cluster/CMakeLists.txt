if(NOT CROSSDOCK_BUILD_PROGRAM)
  return()
endif()
find_package(nlohmann_json 3.9 REQUIRED)

# These need root, so `run` starts them and ctest does not.
add_executable(cluster_test fault_test.cpp network.cpp probe_test.cpp)
target_compile_options(cluster_test PRIVATE -O0)
target_compile_definitions(cluster_test PRIVATE CROSSDOCK_PROGRAM="$<TARGET_FILE:crossdock_program>")
target_link_libraries(cluster_test PRIVATE
  crossdock_tools_common crossdock_test_support GTest::gmock GTest::gtest_main fmt::fmt nlohmann_json::nlohmann_json)
add_dependencies(cluster_test crossdock_program)
