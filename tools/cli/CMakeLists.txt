add_executable(crossdock_program
  balance.cpp
  bench.cpp
  card.cpp
  compare.cpp
  doctor.cpp
  env.cpp
  layout.cpp
  main.cpp
  manifest.cpp
  probe.cpp
  workload_options.cpp)
set_target_properties(crossdock_program PROPERTIES OUTPUT_NAME crossdock RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
# Parsing runs once, and is slow to optimise.
target_compile_options(crossdock_program PRIVATE -O1)
target_link_libraries(crossdock_program PRIVATE crossdock_tools CLI11::CLI11)
install(TARGETS crossdock_program)
