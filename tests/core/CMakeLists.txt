crossdock_test(crossdock_core_tests LABEL core
  SOURCES
    faults.cpp fixture.cpp random_program.cpp
    async_test.cpp bad_input_test.cpp fault_test.cpp late_rank_test.cpp lifetime_test.cpp masked_test.cpp
    memory_test.cpp property_test.cpp random_fault_test.cpp setup_test.cpp shape_test.cpp shrink_test.cpp
    support_test.cpp topology_test.cpp
  USES crossdock_test_support crossdock_chaos)
# These files only say what to do. Optimising them would triple their build and speed up nothing.
target_compile_options(crossdock_core_tests PRIVATE -O0)
