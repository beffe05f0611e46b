# Small real libraries for the loader to choose from. Each lies in its own FOLDER/lib. The healthy ones have higher
# versions than any real copy that this machine may hold.
enable_language(C)
add_custom_target(doctor_fakes)

# fake(FOLDER FILE SOURCE [DEFINE name...] [LINK folder...] [OPTIONS linker-option...])
function(fake folder file source)
  cmake_parse_arguments(PARSE_ARGV 3 arg "" "" "DEFINE;LINK;OPTIONS")
  add_library(fake_${folder} SHARED ${source})
  set_target_properties(fake_${folder} PROPERTIES
    PREFIX "" SUFFIX "" OUTPUT_NAME ${file} LIBRARY_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR}/${folder}/lib
    SKIP_BUILD_RPATH ON)
  target_compile_definitions(fake_${folder} PRIVATE ${arg_DEFINE})
  target_compile_options(fake_${folder} PRIVATE -Wno-unused-parameter)
  target_include_directories(fake_${folder} SYSTEM PRIVATE ${CROSSDOCK_LIBFABRIC_INCLUDE_DIR})
  list(TRANSFORM arg_LINK PREPEND fake_)
  list(TRANSFORM arg_OPTIONS PREPEND LINKER:)
  target_link_libraries(fake_${folder} PRIVATE ${arg_LINK})
  target_link_options(fake_${folder} PRIVATE LINKER:--no-as-needed ${arg_OPTIONS})
  add_dependencies(doctor_fakes fake_${folder})
endfunction()

set(script --version-script=${CMAKE_CURRENT_SOURCE_DIR})
set(here ${CMAKE_CURRENT_BINARY_DIR})

fake(nccl libnccl.so.2 nccl.c DEFINE VERSION=29901 GIN_INTERFACE="ncclGinPlugin_v13")
fake(nccl_old libnccl.so.2 nccl.c DEFINE VERSION=22903 GIN_INTERFACE="ncclGinPlugin_v11")
fake(nccl_stub libnccl.so.2 nccl.c DEFINE VERSION=29901 GIN_INTERFACE="" STUB)
file(WRITE ${here}/nccl/include/nccl.h "")
file(WRITE ${here}/nccl/include/nccl_device.h "")

fake(nvshmem libnvshmem_host.so.3 nvshmem.c DEFINE MINOR=99 OPTIONS ${script}/nvshmem_new.map)
fake(nvshmem_old libnvshmem_host.so.3 nvshmem.c DEFINE MINOR=4 OPTIONS ${script}/nvshmem_old.map)
fake(runpath libframework.so caller.c DEFINE CALLED=nvshmem_malloc LINK nvshmem_old OPTIONS --enable-new-dtags)
set_target_properties(fake_runpath PROPERTIES INSTALL_RPATH $ORIGIN/../../nvshmem_old/lib BUILD_WITH_INSTALL_RPATH ON)
fake(rpath libframework.so caller.c DEFINE CALLED=nvshmem_malloc LINK nvshmem_old
  OPTIONS --disable-new-dtags -rpath=${here}/nvshmem_old/lib)
fake(needs_symbol libextension.so caller.c DEFINE CALLED=nvshmemx_added LINK nvshmem
  OPTIONS --enable-new-dtags -rpath=${here}/nvshmem/lib)
fake(needs_version libextension.so caller.c DEFINE CALLED=nvshmemx_later LINK nvshmem
  OPTIONS --enable-new-dtags -rpath=${here}/nvshmem/lib)
fake(needs_python libextension.so caller.c DEFINE CALLED=PyModule_Create2)

set(linking "LINKING=\"$<TARGET_FILE:fake_libfabric>\"")
add_dependencies(doctor_fakes fake_libfabric)
fake(fabric libfabric.so.1 libfabric.c DEFINE MINOR=99 ${linking} OPTIONS ${script}/libfabric.map -Bsymbolic)
fake(fabric_old libfabric.so.1 libfabric.c DEFINE MINOR=1 ${linking} OPTIONS ${script}/libfabric.map -Bsymbolic)
fake(gdrcopy libgdrapi.so.2 gdrapi.c)
fake(mpi libmpi.so.9999 gdrapi.c)

set(ofi "BANNER=\"Initializing aws-ofi-nccl 1.99.1\"")
fake(plugin libnccl-net-ofi.so plugin.c DEFINE ${ofi} LINK fabric OPTIONS --enable-new-dtags -rpath=${here}/fabric/lib)
fake(plugin_no_gin libnccl-net-ofi.so plugin.c DEFINE ${ofi} WITHOUT_GIN)
fake(plugin_no_gdrcopy libnccl-net-ofi.so plugin.c DEFINE ${ofi} WITHOUT_GDRCOPY)
fake(plugin_mpi libnccl-net-ofi.so plugin.c DEFINE ${ofi} LINK mpi)
fake(plugin_other libnccl-net-ofi.so plugin.c DEFINE BANNER="SHARP")
