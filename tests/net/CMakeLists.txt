add_library(crossdock_chaos STATIC ../support/chaos_fabric.cpp)
target_include_directories(crossdock_chaos PUBLIC ${PROJECT_SOURCE_DIR}/src ${PROJECT_SOURCE_DIR}/tests)
target_link_libraries(crossdock_chaos PUBLIC crossdock_base PRIVATE fmt::fmt)
