# Only what makes, times or checks rows gains from the optimiser.
add_library(crossdock_tools_rows OBJECT
  bench/floor.cpp bench/measure.cpp bench/round_trips.cpp
  probe/arrivals.cpp probe/round.cpp
  workload/random.cpp workload/reference.cpp workload/router.cpp workload/scalars.cpp workload/tokens.cpp)
target_include_directories(crossdock_tools_rows PRIVATE ${XXHASH_INCLUDE_DIR})
target_link_libraries(crossdock_tools_rows PRIVATE crossdock_tools_common fmt::fmt)

crossdock_tool(crossdock_tools_measure USES crossdock_tools_common ${XXHASH_LIBRARY} SOURCES
  $<TARGET_OBJECTS:crossdock_tools_rows>
  json.cpp
  balance/command.cpp balance/recorded_loads.cpp
  bench/baselines.cpp bench/bench.cpp bench/mpi_baseline.cpp
  launch/cores.cpp launch/local_ranks.cpp launch/outcome.cpp launch/run_job.cpp launch/shared_board.cpp
  page/activity.cpp page/charts.cpp page/html.cpp page/page.cpp page/phases.cpp page/sections.cpp page/style.cpp
  probe/page_report.cpp probe/probe.cpp probe/text_report.cpp
  workload/devices.cpp workload/routing_file.cpp workload/row_sorter.cpp workload/workload.cpp)
target_include_directories(crossdock_tools_measure PRIVATE ${XXHASH_INCLUDE_DIR})
