crossdock_layer(crossdock_exchange
  SOURCES
    agreement.cpp channel.cpp checks.cpp combine.cpp context.cpp delivery.cpp dispatch.cpp engine.cpp hooks.cpp
    inquiry.cpp mesh.cpp messages.cpp operation.cpp output.cpp returns.cpp runner.cpp settings.cpp setup.cpp
    shrink.cpp staging.cpp summer.cpp supervisor.cpp together.cpp trace_file.cpp tracer.cpp watch.cpp weight_relay.cpp
  USES crossdock_net crossdock_node crossdock_device crossdock_plan crossdock_base)

if(CROSSDOCK_HAS_CUDA)
  set(sources
    combine_program.cpp delivery_program.cpp gpu_combine.cpp gpu_delivery.cpp gpu_operation.cpp proxy.cpp queue.cpp
    recorder.cpp station.cpp survey.cpp target_planes.cpp)
  list(TRANSFORM sources PREPEND gpu/)
  target_sources(crossdock_exchange PRIVATE ${sources})
  target_link_libraries(crossdock_exchange PRIVATE crossdock_gpu)
  crossdock_use_cuda(crossdock_exchange)
else()
  target_sources(crossdock_exchange PRIVATE gpu/absent.cpp)
endif()
