add_library(crossdock_chaos STATIC ../support/chaos_fabric.cpp)
target_include_directories(crossdock_chaos PUBLIC ${PROJECT_SOURCE_DIR}/src ${PROJECT_SOURCE_DIR}/tests)
target_link_libraries(crossdock_chaos PUBLIC crossdock_base PRIVATE fmt::fmt)

# Compiled into every test that runs ranks, since nothing refers to it.
target_sources(crossdock_test_support INTERFACE ${CMAKE_CURRENT_SOURCE_DIR}/known_leaks.cpp)

add_library(fake_libfabric MODULE fake_discovery.cpp fake_objects.cpp)
target_compile_options(fake_libfabric PRIVATE -O1)
target_include_directories(fake_libfabric PRIVATE ${PROJECT_SOURCE_DIR}/tests)
target_include_directories(fake_libfabric SYSTEM PRIVATE ${CROSSDOCK_LIBFABRIC_INCLUDE_DIR})
target_link_options(fake_libfabric PRIVATE
  LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/fake_libfabric.map LINKER:-Bsymbolic)

crossdock_test(net_test LABEL net
  SOURCES bulk_test.cpp chaos_fabric_test.cpp link_contract_test.cpp nic_choice_test.cpp rdma_modes_test.cpp
          system_fabric_test.cpp traffic.cpp
  USES crossdock_chaos crossdock_net crossdock_fabric crossdock_test_support ${CMAKE_DL_LIBS})
target_compile_definitions(net_test PRIVATE CROSSDOCK_FAKE_LIBFABRIC="$<TARGET_FILE:fake_libfabric>")
target_include_directories(net_test SYSTEM PRIVATE ${CROSSDOCK_LIBFABRIC_INCLUDE_DIR})
add_dependencies(net_test fake_libfabric)

add_subdirectory(${PROJECT_SOURCE_DIR}/models models)
