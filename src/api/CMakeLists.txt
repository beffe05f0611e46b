crossdock_layer(crossdock SOURCES exchange.cpp requests.cpp
  USES crossdock_exchange crossdock_node crossdock_device crossdock_plan crossdock_base)
add_library(crossdock::crossdock ALIAS crossdock)
