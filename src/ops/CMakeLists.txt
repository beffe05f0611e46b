add_subdirectory(job)

find_package(nlohmann_json 3.9 REQUIRED)
find_path(XXHASH_INCLUDE_DIR xxhash.h REQUIRED)
find_library(XXHASH_LIBRARY xxhash REQUIRED)

add_library(crossdock_ops STATIC
  json.cpp memory.cpp report.cpp text.cpp version.cpp
  bench/bench.cpp bench/measure.cpp bench/round_trips.cpp
  input/csv.cpp input/environment.cpp input/settings.cpp input/shell_words.cpp input/spelling.cpp input/text_file.cpp
  launch/cores.cpp launch/local_ranks.cpp launch/outcome.cpp launch/plan.cpp launch/run_job.cpp launch/shared_board.cpp
  probe/arrivals.cpp probe/fabric.cpp probe/probe.cpp probe/round.cpp probe/text_report.cpp
  workload/model.cpp workload/model_config.cpp workload/random.cpp workload/reference.cpp workload/router.cpp
  workload/routing_file.cpp workload/scalars.cpp workload/devices.cpp workload/tokens.cpp workload/workload.cpp)
target_include_directories(crossdock_ops PUBLIC ${PROJECT_SOURCE_DIR}/src PRIVATE ${XXHASH_INCLUDE_DIR})
target_link_libraries(crossdock_ops
  PUBLIC crossdock crossdock_job
  PRIVATE fmt::fmt nlohmann_json::nlohmann_json Threads::Threads ${XXHASH_LIBRARY})
foreach(folder document machine determinism variables environment compare doctor layout card)
  add_subdirectory(${folder})
endforeach()

# Only what makes, times or checks rows gains from the optimiser. The rest runs once, and is slow to optimise.
get_target_property(cold crossdock_ops SOURCES)
list(FILTER cold EXCLUDE REGEX "^(bench|probe|workload|input)/")
set_source_files_properties(${cold} workload/model_config.cpp PROPERTIES COMPILE_OPTIONS -O1)
