find_package(hwy 1.0.3 REQUIRED)
include(${PROJECT_SOURCE_DIR}/cmake/Cuda.cmake)

crossdock_layer(crossdock_device
  SOURCES cpu.cpp cpu_arithmetic.cpp cuda/current_stream.cpp kernels.cpp rows.cpp store_tuner.cpp transforms.cpp
  USES crossdock_base hwy::hwy ${CMAKE_DL_LIBS})
# Highway includes these once per instruction set.
set_source_files_properties(rows.cpp transforms.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)

if(CROSSDOCK_HAS_CUDA)
  crossdock_use_cuda(crossdock_device)
  target_sources(crossdock_device PRIVATE cuda/arithmetic.cpp cuda/driver.cpp cuda/gpu.cpp cuda/memory.cpp)
  crossdock_embed_kernels(crossdock_device
    cuda/arithmetic.cu
    cuda/compact.cu
    cuda/exchange/plan.cu
    cuda/exchange/scatter.cu
    cuda/exchange/sum.cu)
else()
  target_sources(crossdock_device PRIVATE cuda/absent.cpp)
endif()
