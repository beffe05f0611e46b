crossdock_test(layout_tests LABEL tools
  SOURCES cards_test.cpp documents_test.cpp recipes_test.cpp rules_test.cpp scripts_test.cpp
  USES crossdock_tools_harness)
# These are mostly tables, which take long to optimise and no time to run.
target_compile_options(layout_tests PRIVATE -O0)
