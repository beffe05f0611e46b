crossdock_test(balance_tests LABEL ops
  SOURCES balance_test.cpp command_test.cpp
  USES crossdock_ops_harness)
