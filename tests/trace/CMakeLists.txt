find_package(nlohmann_json 3.9 REQUIRED)

crossdock_test(trace_tests LABEL core
  SOURCES statistics_test.cpp trace_test.cpp
  USES crossdock_test_support nlohmann_json::nlohmann_json)
target_compile_options(trace_tests PRIVATE -O0)
