target_sources(crossdock_ops PRIVATE rules.cpp)
