target_sources(crossdock_ops PRIVATE conflicts.cpp names.cpp variables.cpp)
