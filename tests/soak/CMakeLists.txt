add_executable(crossdock_soak crew.cpp main.cpp player.cpp schedule.cpp ${PROJECT_SOURCE_DIR}/tools/common/progress.cpp)
target_include_directories(crossdock_soak PRIVATE ${PROJECT_SOURCE_DIR}/tools)
target_compile_options(crossdock_soak PRIVATE -O0)
target_link_libraries(crossdock_soak PRIVATE crossdock_core_helpers fmt::fmt)

add_test(NAME Soak.AShortOnePasses COMMAND crossdock_soak --calls 4000 --kills 5)
# This round has batches large enough to leave spare tables behind.
add_test(NAME Soak.SpareTablesAreNoLeak COMMAND crossdock_soak --round 6)
set_tests_properties(Soak.AShortOnePasses Soak.SpareTablesAreNoLeak PROPERTIES LABELS soak TIMEOUT 300)

# The soak must fail, and say why. Those plants that it has to wait for get little patience.
function(crossdock_plant fault patience finding)
  add_test(NAME Soak.NoticesAPlanted.${fault} COMMAND sh -c [["$@"; echo "exit $?"]] sh
    $<TARGET_FILE:crossdock_soak> --calls 300 --kills 0 --round 0 --plant ${fault} --patience ${patience})
  set_tests_properties(Soak.NoticesAPlanted.${fault} PROPERTIES LABELS soak TIMEOUT 300
    PASS_REGULAR_EXPRESSION "FAIL: ${finding}.*To replay it: .* --round 0\nexit 1")
endfunction()

crossdock_plant(bit 120 "wrong result: .* and should be 0x")
crossdock_plant(hang 1 "hang: no rank has changed phase")
crossdock_plant(crash 120 "crash: seat .: Terminated")
crossdock_plant(descriptor 120 "leak: seat .: descriptors")
crossdock_plant(thread 4 "leak: seat .: threads")
crossdock_plant(mapping 120 "leak: seat .: shared mappings")
crossdock_plant(lease 4 "leak: seat .: heap leases")
crossdock_plant(route 4 "leak: seat .: live routes")
if(NOT CROSSDOCK_SANITIZE)
  crossdock_plant(memory 120 "leak: seat .: allocated bytes")
endif()
