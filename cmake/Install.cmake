# The headers and the CMake package. Each layer adds its own library to the export set.
include(CMakePackageConfigHelpers)

set(package_dir ${CMAKE_INSTALL_LIBDIR}/cmake/crossdock)

install(DIRECTORY ${PROJECT_SOURCE_DIR}/include/crossdock TYPE INCLUDE)
install(FILES ${PROJECT_SOURCE_DIR}/LICENSE TYPE DOC)
install(EXPORT crossdockTargets NAMESPACE crossdock:: DESTINATION ${package_dir})

write_basic_package_version_file(${PROJECT_BINARY_DIR}/crossdockConfigVersion.cmake COMPATIBILITY SameMinorVersion)
install(FILES ${CMAKE_CURRENT_LIST_DIR}/crossdockConfig.cmake ${PROJECT_BINARY_DIR}/crossdockConfigVersion.cmake
  DESTINATION ${package_dir})
