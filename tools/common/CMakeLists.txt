crossdock_tool(crossdock_tools_common USES crossdock crossdock_base crossdock_fabric SOURCES
  process.cpp progress.cpp report.cpp text.cpp version.cpp
  determinism/rules.cpp
  document/atomic_file.cpp document/json_reader.cpp document/node.cpp document/writers.cpp document/yaml_reader.cpp
  input/csv.cpp input/environment.cpp input/settings.cpp input/spelling.cpp input/text_file.cpp
  job/hub.cpp job/job.cpp job/key.cpp job/launchers.cpp job/lineage.cpp job/locate.cpp job/rendezvous.cpp
  job/sockets.cpp job/wire.cpp
  machine/counters.cpp machine/machine.cpp machine/nccl_conf.cpp
  model/labels.cpp model/model.cpp model/model_config.cpp model/placement_file.cpp
  ranks/fabric.cpp ranks/plan.cpp
  variables/conflicts.cpp variables/names.cpp variables/variables.cpp)
target_include_directories(crossdock_tools_common PUBLIC ${PROJECT_SOURCE_DIR}/tools ${PROJECT_SOURCE_DIR}/src)
target_compile_definitions(crossdock_tools_common PUBLIC CROSSDOCK_VERSION="${PROJECT_VERSION}")
# The target got its namespace in 0.8.
target_link_libraries(crossdock_tools_common PRIVATE $<IF:$<TARGET_EXISTS:yaml-cpp::yaml-cpp>,yaml-cpp::yaml-cpp,yaml-cpp>)
