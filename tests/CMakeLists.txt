find_package(GTest REQUIRED)
include(GoogleTest)

# One test program: crossdock_test(NAME LABEL label [ENVIRONMENT name=value] SOURCES file... USES target...).
function(crossdock_test name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "LABEL;ENVIRONMENT" "SOURCES;USES")
  add_executable(${name} ${arg_SOURCES})
  # Tests are slow to optimise and spend their time in the library.
  target_compile_options(${name} PRIVATE -O0)
  target_include_directories(${name} PRIVATE ${PROJECT_SOURCE_DIR}/src ${PROJECT_SOURCE_DIR}/tests)
  target_link_libraries(${name} PRIVATE ${arg_USES} GTest::gmock GTest::gtest_main fmt::fmt)
  if(arg_ENVIRONMENT)
    set(environment ENVIRONMENT ${arg_ENVIRONMENT})
  endif()
  # The core's cases run on GPUs too, and CTest would merge the labels and variables of tests with one name.
  if(arg_LABEL STREQUAL cuda)
    set(prefix TEST_PREFIX cuda.)
  endif()
  gtest_discover_tests(${name} ${prefix} DISCOVERY_MODE PRE_TEST
    PROPERTIES LABELS ${arg_LABEL} TIMEOUT 300 ${environment})
endfunction()

foreach(folder support unit device net job core layer trace tools)
  add_subdirectory(${folder})
endforeach()
if(CROSSDOCK_HAS_CUDA)
  add_subdirectory(cuda)
endif()
add_subdirectory(fuzz)
add_subdirectory(soak)
add_subdirectory(package)
add_subdirectory(cluster)
add_subdirectory(verbs)
