# Each target runs briefly under ctest. For a coverage-guided run, configure with clang and
# -DCROSSDOCK_SANITIZE=address,undefined,fuzzer-no-link, build NAME and NAME_libfuzzer, and in this folder of the build:
#   mkdir corpus && ./NAME --corpus corpus && ./NAME_libfuzzer -max_total_time=30 corpus
add_library(crossdock_fuzz_driver STATIC driver.cpp)
target_include_directories(crossdock_fuzz_driver PRIVATE ${PROJECT_SOURCE_DIR}/tests)
target_link_libraries(crossdock_fuzz_driver PRIVATE crossdock_base)

# crossdock_fuzz(NAME parser_source...). Linking whole layers would also instrument the row kernels, which takes minutes.
function(crossdock_fuzz name)
  list(TRANSFORM ARGN PREPEND ${PROJECT_SOURCE_DIR}/src/ OUTPUT_VARIABLE parsers)
  add_library(${name}_objects OBJECT ${name}.cpp ${parsers})
  target_compile_options(${name}_objects PRIVATE -O1)
  target_include_directories(${name}_objects PRIVATE ${PROJECT_SOURCE_DIR}/src ${PROJECT_SOURCE_DIR}/tests)
  target_link_libraries(${name}_objects PUBLIC crossdock_base fmt::fmt)

  add_executable(${name})
  target_link_libraries(${name} PRIVATE ${name}_objects crossdock_fuzz_driver)
  add_test(NAME ${name} COMMAND ${name})
  set_tests_properties(${name} PROPERTIES LABELS unit TIMEOUT 300)
  if(CROSSDOCK_SANITIZE MATCHES "fuzzer")
    add_executable(${name}_libfuzzer)
    target_link_libraries(${name}_libfuzzer PRIVATE ${name}_objects -fsanitize=fuzzer)
  endif()
endfunction()

crossdock_fuzz(messages_fuzz exchange/messages.cpp)
crossdock_fuzz(rendezvous_fuzz ops/job/wire.cpp)
crossdock_fuzz(ring_fuzz exchange/channel.cpp net/ring_pipe.cpp)
