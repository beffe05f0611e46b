crossdock_tool(crossdock_tools_inspect USES crossdock_tools_common ${CMAKE_DL_LIBS} SOURCES
  compare/command.cpp compare/compare.cpp compare/keys.cpp compare/log.cpp compare/readers.cpp compare/value.cpp
  doctor/child.cpp doctor/doctor.cpp doctor/elf.cpp doctor/evidence.cpp doctor/examination.cpp doctor/host_checks.cpp
  doctor/job_checks.cpp doctor/libraries.cpp doctor/library_checks.cpp doctor/network_checks.cpp
  doctor/python_checks.cpp doctor/ranks.cpp doctor/report.cpp doctor/search.cpp doctor/stack_checks.cpp
  doctor/steps.cpp doctor/variable_checks.cpp
  environment/built_in_profiles.cpp environment/commands.cpp environment/discovery.cpp environment/formats.cpp
  environment/profile.cpp environment/references.cpp environment/resolve.cpp environment/script.cpp)
target_include_directories(crossdock_tools_inspect SYSTEM PRIVATE ${CROSSDOCK_LIBFABRIC_INCLUDE_DIR})
target_link_libraries(crossdock_tools_inspect PRIVATE PkgConfig::libelf)
