find_package(GTest REQUIRED)
include(GoogleTest)

# One test program: crossdock_test(NAME LABEL label SOURCES file... USES target...).
function(crossdock_test name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "LABEL" "SOURCES;USES")
  add_executable(${name} ${arg_SOURCES})
  # Tests are slow to compile and spend their time in the library.
  target_compile_options(${name} PRIVATE -O1)
  target_include_directories(${name} PRIVATE ${PROJECT_SOURCE_DIR}/src ${PROJECT_SOURCE_DIR}/tests)
  target_link_libraries(${name} PRIVATE ${arg_USES} GTest::gmock GTest::gtest_main fmt::fmt)
  gtest_discover_tests(${name} DISCOVERY_MODE PRE_TEST PROPERTIES LABELS ${arg_LABEL} TIMEOUT 300)
endfunction()

foreach(folder support unit device net job core ops)
  add_subdirectory(${folder})
endforeach()
add_subdirectory(fuzz)
add_subdirectory(package)
add_subdirectory(cluster)
