crossdock_test(page_tests LABEL tools
  SOURCES page_test.cpp progress_test.cpp
  USES crossdock_tools_harness)
target_compile_options(page_tests PRIVATE -O0)
target_compile_definitions(page_tests PRIVATE CROSSDOCK_HAS_BASELINE=$<IF:$<BOOL:${CROSSDOCK_BUILD_BENCH}>,true,false>)
