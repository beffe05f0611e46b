crossdock_test(balance_tests LABEL tools
  SOURCES balance_test.cpp command_test.cpp
  USES crossdock_tools_harness)
