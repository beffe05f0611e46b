# One part of the program: crossdock_tool(NAME SOURCES file... USES target...). It runs once, and is slow to optimise.
function(crossdock_tool name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" "SOURCES;USES")
  add_library(${name} STATIC ${arg_SOURCES})
  target_compile_options(${name} PRIVATE -O1)
  target_link_libraries(${name} PUBLIC ${arg_USES} PRIVATE fmt::fmt Threads::Threads)
endfunction()

foreach(part common measure inspect recipes cli)
  add_subdirectory(${part})
endforeach()

add_library(crossdock_tools INTERFACE)
target_link_libraries(crossdock_tools INTERFACE crossdock_tools_measure crossdock_tools_inspect crossdock_tools_recipes)
