# Provides crossdock::crossdock. The libraries are static, so their users link what they depend on.
include(CMakeFindDependencyMacro)

find_dependency(Threads)
find_dependency(fmt)
find_dependency(hwy)
find_dependency(PkgConfig)
pkg_check_modules(hwloc QUIET IMPORTED_TARGET hwloc>=2.1)
if(NOT hwloc_FOUND)
  set(crossdock_FOUND FALSE)
  set(crossdock_NOT_FOUND_MESSAGE "crossdock needs hwloc 2.1 or later; on Debian or Ubuntu, install libhwloc-dev")
  return()
endif()

include(${CMAKE_CURRENT_LIST_DIR}/crossdockTargets.cmake)
