execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir
  OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
find_package(nanobind CONFIG REQUIRED)

if(SKBUILD_SABI_COMPONENT)
  set(abi STABLE_ABI)
endif()
nanobind_add_module(crossdock_python ${abi} NB_SUPPRESS_WARNINGS NOMINSIZE PROTECT_STACK
  allocator.cpp arguments.cpp balance.cpp caller_tables.cpp determinism.cpp exchange.cpp interpreter.cpp job.cpp
  kernels.cpp layer.cpp module.cpp quick_read.cpp requests.cpp route.cpp session.cpp tensors.cpp transport_proof.cpp)
# So far it links only nanobind's own library, whose warnings are not ours to fix.
get_target_property(nanobind_library crossdock_python LINK_LIBRARIES)
target_compile_options(${nanobind_library} PRIVATE -w)
target_include_directories(crossdock_python PRIVATE ${PROJECT_SOURCE_DIR}/src)
set_target_properties(crossdock_python PROPERTIES OUTPUT_NAME _native)
target_compile_definitions(crossdock_python PRIVATE CROSSDOCK_VERSION="${PROJECT_VERSION}")
target_link_libraries(crossdock_python PRIVATE crossdock crossdock_tools_common fmt::fmt ${CMAKE_DL_LIBS})
# The library's symbols must not meet those of another copy, or of torch's fmt, in the same process.
target_link_options(crossdock_python PRIVATE LINKER:--exclude-libs,ALL LINKER:-Bsymbolic)

# Makes the source folder importable, with PYTHONPATH=python.
add_custom_target(python-in-place
  COMMAND ${CMAKE_COMMAND} -E create_symlink $<TARGET_FILE:crossdock_python>
          ${PROJECT_SOURCE_DIR}/python/crossdock/$<TARGET_FILE_NAME:crossdock_python>
  DEPENDS crossdock_python)

if(NOT CROSSDOCK_BUILD_PROGRAM)
  message(FATAL_ERROR "The Python package includes the program; set CROSSDOCK_BUILD_PROGRAM")
endif()
cmake_path(GET Python_EXECUTABLE PARENT_PATH python_bin)
find_program(CROSSDOCK_PATCHELF patchelf HINTS ${python_bin} REQUIRED)
file(GENERATE OUTPUT bundle.cmake CONTENT "
set(EXTENSION [[$<TARGET_FILE:crossdock_python>]])
set(PROGRAM [[$<TARGET_FILE:crossdock_program>]])
set(LAUNCHER [[${PROJECT_SOURCE_DIR}/python/_crossdock_command.py]])
set(PATCHELF [[${CROSSDOCK_PATCHELF}]])
set(STRIP [[${CMAKE_STRIP}]])
include([[${PROJECT_SOURCE_DIR}/cmake/Bundle.cmake]])
")
install(SCRIPT ${CMAKE_CURRENT_BINARY_DIR}/bundle.cmake COMPONENT python EXCLUDE_FROM_ALL)
