add_subdirectory(fakes)

crossdock_test(doctor_tests LABEL tools
  SOURCES faults_test.cpp parts_test.cpp report_test.cpp site.cpp
  USES crossdock_tools_harness)
target_compile_definitions(doctor_tests PRIVATE CROSSDOCK_FAKES="${CMAKE_CURRENT_BINARY_DIR}/fakes")
add_dependencies(doctor_tests doctor_fakes)
