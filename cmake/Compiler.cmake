set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)

# GCC fuses multiplies and adds even across intrinsics, which would change the bits of a sum.
add_compile_options(-ffp-contract=off -fno-semantic-interposition -Wall -Wextra -Wshadow)
if(CROSSDOCK_WERROR)
  add_compile_options(-Werror)
endif()
if(CROSSDOCK_SANITIZE)
  add_compile_options(-fsanitize=${CROSSDOCK_SANITIZE} -fno-sanitize-recover=all -fno-omit-frame-pointer)
  # The instrumentation makes GCC see uninitialised strings in empty optionals.
  add_compile_options($<$<CXX_COMPILER_ID:GNU>:-Wno-maybe-uninitialized>)
  add_link_options(-fsanitize=${CROSSDOCK_SANITIZE})
endif()

# One layer of the library: crossdock_layer(NAME SOURCES file... USES target...).
function(crossdock_layer name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" "SOURCES;USES")
  add_library(${name} STATIC ${arg_SOURCES})
  target_compile_features(${name} PUBLIC cxx_std_20)
  target_include_directories(${name}
    PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include> $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>
    PRIVATE ${PROJECT_SOURCE_DIR}/src)
  target_link_libraries(${name} PRIVATE ${arg_USES} fmt::fmt Threads::Threads)
  install(TARGETS ${name} EXPORT crossdockTargets)
endfunction()
