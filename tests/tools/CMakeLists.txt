if(NOT CROSSDOCK_BUILD_PROGRAM)
  return()
endif()

find_package(nlohmann_json 3.9 REQUIRED)
# Runs the real program, for every folder's tests.
add_library(crossdock_tools_harness STATIC program.cpp)
target_compile_options(crossdock_tools_harness PRIVATE -O1)
target_compile_definitions(crossdock_tools_harness PRIVATE
  "CROSSDOCK_PROGRAM=\"$<TARGET_FILE:crossdock_program>\"" "CROSSDOCK_SOURCE=\"${PROJECT_SOURCE_DIR}\"")
target_include_directories(crossdock_tools_harness PUBLIC .)
target_link_libraries(crossdock_tools_harness PUBLIC crossdock_tools GTest::gtest PRIVATE nlohmann_json::nlohmann_json)
add_dependencies(crossdock_tools_harness crossdock_program)

crossdock_test(tools_tests LABEL tools
  SOURCES counters_test.cpp files_test.cpp launch_test.cpp probe_test.cpp program_test.cpp workload_test.cpp
  USES crossdock_tools_harness)
add_subdirectory(balance)
add_subdirectory(environment)
add_subdirectory(layout)
add_subdirectory(doctor)
add_subdirectory(page)
