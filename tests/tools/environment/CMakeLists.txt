crossdock_test(environment_tests LABEL tools
  SOURCES commands_test.cpp compare_test.cpp determinism_test.cpp profiles_test.cpp
  USES crossdock_tools_harness)
# These are mostly tables, which take long to optimise and no time to run.
target_compile_options(environment_tests PRIVATE -O0)
