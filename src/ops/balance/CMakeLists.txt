target_sources(crossdock_ops PRIVATE command.cpp recorded_loads.cpp)
