# Each target runs briefly under ctest. For a coverage-guided run, configure with clang and
# -DCROSSDOCK_SANITIZE=address,undefined,fuzzer-no-link, and in this folder of the build:
#   mkdir corpus && ./NAME --corpus corpus && ./NAME_libfuzzer -max_total_time=30 corpus
add_library(crossdock_fuzz_driver STATIC driver.cpp)
target_include_directories(crossdock_fuzz_driver PUBLIC ${PROJECT_SOURCE_DIR}/src ${PROJECT_SOURCE_DIR}/tests)
target_link_libraries(crossdock_fuzz_driver PUBLIC crossdock_base)

function(crossdock_fuzz name)
  add_executable(${name} ${name}.cpp)
  target_link_libraries(${name} PRIVATE crossdock_fuzz_driver ${ARGN})
  add_test(NAME ${name} COMMAND ${name})
  set_tests_properties(${name} PROPERTIES LABELS unit TIMEOUT 300)
  if(CROSSDOCK_SANITIZE MATCHES "fuzzer")
    add_executable(${name}_libfuzzer ${name}.cpp)
    target_include_directories(${name}_libfuzzer PRIVATE ${PROJECT_SOURCE_DIR}/src ${PROJECT_SOURCE_DIR}/tests)
    target_link_libraries(${name}_libfuzzer PRIVATE ${ARGN} -fsanitize=fuzzer)
  endif()
endfunction()

if(CROSSDOCK_BUILD_PROGRAM)
  crossdock_fuzz(rendezvous_fuzz crossdock_job)
endif()

crossdock_fuzz(messages_fuzz crossdock_exchange)
