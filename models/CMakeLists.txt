find_program(CROSSDOCK_SPIN spin)
if(NOT CROSSDOCK_SPIN)
  message(WARNING "spin is not installed, so the protocol's model will not be checked")
  return()
endif()

function(check_ring name outcome)
  add_test(NAME RingModel.${name}
    COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/check.sh ${CMAKE_CURRENT_SOURCE_DIR}/ring.pml ${outcome} ${ARGN})
  set_tests_properties(RingModel.${name} PROPERTIES LABELS model TIMEOUT 300)
endfunction()

check_ring(HoldsForTwoSlotsAndThreeCalls holds -DSLOTS=2 -DCALLS=3)
check_ring(HoldsForFourSlotsAndOneCall holds -DSLOTS=4 -DCALLS=1)

check_ring(RejectsSendingWithoutACredit assertion -DBUG_IGNORE_CREDITS)
check_ring(RejectsRefillingBeforeTheTag assertion -DBUG_IGNORE_TAGS)
check_ring(RejectsCreditingUnreadSlots assertion -DBUG_CREDIT_ON_ARRIVAL)
check_ring(RejectsReportingCreditsTwice assertion -DBUG_REPORT_CREDITS_TWICE)
check_ring(RejectsAssumingOrderedWrites assertion -DBUG_ASSUME_ORDER)
check_ring(RejectsOmittingCreditWrites deadlock -DBUG_NO_CREDIT_WRITES)
check_ring(RejectsKeepingOldMessages deadlock -DBUG_KEEP_OLD_MESSAGES)
check_ring(RejectsDroppingNewMessages assertion -DBUG_DROP_NEW_MESSAGES -DCALLS=2)
