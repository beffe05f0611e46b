if(NOT CROSSDOCK_HAS_CUDA)
  return()
endif()

crossdock_layer(crossdock_gpu
  SOURCES allocation.cpp doorbell.cpp heap.cpp heap_segments.cpp keeper.cpp letterbox.cpp peer_heaps.cpp streams.cpp
  USES crossdock_node crossdock_device crossdock_base)
crossdock_use_cuda(crossdock_gpu)
