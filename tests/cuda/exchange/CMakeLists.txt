crossdock_cuda_test(cuda_exchange_test SOURCES main.cpp nccl_test.cpp paths_test.cpp USES crossdock_core_cases)

if(CROSSDOCK_BUILD_PROGRAM)
  crossdock_cuda_test(cuda_program_test SOURCES program_test.cpp USES crossdock_tools_harness)
endif()
