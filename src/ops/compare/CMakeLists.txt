target_sources(crossdock_ops PRIVATE command.cpp compare.cpp keys.cpp log.cpp readers.cpp value.cpp)
