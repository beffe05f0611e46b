if(NOT CROSSDOCK_BUILD_PROGRAM)
  return()
endif()

crossdock_test(job_test LABEL job SOURCES counters_test.cpp launch_test.cpp rendezvous_test.cpp USES crossdock_job)
