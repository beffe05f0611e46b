crossdock_cuda_test(cuda_streams_test SOURCES graph_test.cpp node_test.cpp order_test.cpp USES crossdock_test_support)
target_compile_options(cuda_streams_test PRIVATE -O0)
