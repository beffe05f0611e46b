crossdock_layer(crossdock_base
  SOURCES descriptor.cpp environment.cpp group.cpp mapping.cpp tensor.cpp text.cpp workers.cpp)
