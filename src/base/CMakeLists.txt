crossdock_layer(crossdock_base
  SOURCES descriptor.cpp environment.cpp group.cpp mapping.cpp resources.cpp tensor.cpp text.cpp workers.cpp)
