crossdock_test(environment_tests LABEL ops
  SOURCES commands_test.cpp compare_test.cpp determinism_test.cpp profiles_test.cpp
  USES crossdock_ops_harness)
# These are mostly tables, which take long to optimise and no time to run.
target_compile_options(environment_tests PRIVATE -O0)
