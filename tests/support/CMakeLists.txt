add_library(crossdock_test_support STATIC
  board.cpp footprint.cpp host_exchange.cpp ranks.cpp reference.cpp reference_combine.cpp round_trip.cpp
  run_ranks.cpp values.cpp)
# The reference is scalar, and most of the tests' time goes into it.
target_compile_options(crossdock_test_support PRIVATE -O2)
target_include_directories(crossdock_test_support PUBLIC ${PROJECT_SOURCE_DIR}/tests PRIVATE ${PROJECT_SOURCE_DIR}/src)
target_link_libraries(crossdock_test_support PUBLIC crossdock GTest::gtest Threads::Threads)
