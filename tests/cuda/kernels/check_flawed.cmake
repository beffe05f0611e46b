# Expects check_compiled.cmake to find every fault of flawed.cu.
# Usage: cmake -DNVCC=path -DSTEM=path -P check_flawed.cmake
set(here ${CMAKE_CURRENT_LIST_DIR})
execute_process(COMMAND ${NVCC} -arch=compute_80 --ptx -o ${STEM}.ptx ${here}/flawed.cu COMMAND_ERROR_IS_FATAL ANY)
set(ARCHITECTURES 80)
include(${here}/../../../cmake/CudaAssemble.cmake)

execute_process(
  COMMAND ${CMAKE_COMMAND} -DSTEMS=${STEM} -DARCHITECTURES=80 "-DWIDE=flawed;absent" -P ${here}/check_compiled.cmake
  RESULT_VARIABLE failed ERROR_VARIABLE complaints)
string(REGEX REPLACE "[ \n]+" " " complaints "${complaints}")
foreach(expected "fused multiply-add" "may be fused" "local memory" "flawed on sm_80 spills.* 256 bytes stack frame"
    "no 128-bit ld" "no 128-bit st" "No kernel matches absent")
  if(NOT failed OR NOT complaints MATCHES "${expected}")
    message(FATAL_ERROR "Expected \"${expected}\" in: ${complaints}")
  endif()
endforeach()
