crossdock_tool(crossdock_job USES crossdock_base SOURCES
  job/derive.cpp job/hub.cpp job/job.cpp job/key.cpp job/launchers.cpp job/lineage.cpp job/node_count.cpp
  job/rendezvous.cpp job/slurm.cpp job/sockets.cpp job/wire.cpp)
target_include_directories(crossdock_job PUBLIC ${PROJECT_SOURCE_DIR}/tools ${PROJECT_SOURCE_DIR}/src)
target_compile_definitions(crossdock_job PUBLIC CROSSDOCK_VERSION="${PROJECT_VERSION}")

crossdock_tool(crossdock_tools_common USES crossdock crossdock_job crossdock_fabric SOURCES
  process.cpp progress.cpp report.cpp text.cpp version.cpp
  determinism/rules.cpp
  document/atomic_file.cpp document/json_reader.cpp document/node.cpp document/writers.cpp document/yaml_reader.cpp
  input/csv.cpp input/environment.cpp input/settings.cpp input/spelling.cpp input/text_file.cpp
  machine/counters.cpp machine/machine.cpp machine/nccl_conf.cpp
  model/labels.cpp model/model.cpp model/model_config.cpp model/placement_file.cpp
  ranks/fabric.cpp ranks/plan.cpp
  variables/conflicts.cpp variables/names.cpp variables/variables.cpp)
# The target got its namespace in 0.8.
target_link_libraries(crossdock_tools_common PRIVATE $<IF:$<TARGET_EXISTS:yaml-cpp::yaml-cpp>,yaml-cpp::yaml-cpp,yaml-cpp>)
