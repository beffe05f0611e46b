target_sources(crossdock_ops PRIVATE counters.cpp machine.cpp nccl_conf.cpp)
# Only for its reading of sysfs.
target_link_libraries(crossdock_ops PRIVATE crossdock_fabric)
