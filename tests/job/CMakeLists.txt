if(NOT CROSSDOCK_BUILD_PROGRAM)
  return()
endif()

crossdock_test(job_test LABEL job SOURCES key_test.cpp launch_test.cpp rendezvous_test.cpp USES crossdock_tools_common)

add_test(NAME Launcher.RealMpirun COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/mpirun_test $<TARGET_FILE:crossdock_program>)
set_tests_properties(Launcher.RealMpirun PROPERTIES LABELS job SKIP_RETURN_CODE 77 TIMEOUT 300)
