add_executable(crossdock-bench-gpu across_gpus.cpp main.cpp one_gpu.cpp rig.cpp threads.cpp)
# It spends its time on the GPU.
target_compile_options(crossdock-bench-gpu PRIVATE -O1)
target_include_directories(crossdock-bench-gpu PRIVATE ${PROJECT_SOURCE_DIR}/tests)
target_link_libraries(crossdock-bench-gpu PRIVATE crossdock_tools crossdock_cuda_driver crossdock_link fmt::fmt)
crossdock_use_cuda(crossdock-bench-gpu)
