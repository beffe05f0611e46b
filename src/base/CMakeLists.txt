crossdock_layer(crossdock_base SOURCES descriptor.cpp environment.cpp group.cpp tensor.cpp)
