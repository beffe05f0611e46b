if(NOT CROSSDOCK_BUILD_PROGRAM)
  return()
endif()

find_package(nlohmann_json 3.9 REQUIRED)
crossdock_test(ops_tests LABEL ops
  SOURCES files_test.cpp launch_test.cpp probe_test.cpp program.cpp program_test.cpp workload_test.cpp
  USES crossdock_ops nlohmann_json::nlohmann_json)
set_source_files_properties(program.cpp PROPERTIES COMPILE_DEFINITIONS
  "CROSSDOCK_PROGRAM=\"$<TARGET_FILE:crossdock_program>\";CROSSDOCK_DATA=\"${PROJECT_SOURCE_DIR}/../shared/data\"")
add_dependencies(ops_tests crossdock_program)
