crossdock_layer(crossdock_exchange
  SOURCES
    agreement.cpp channel.cpp checks.cpp combine.cpp context.cpp delivery.cpp dispatch.cpp engine.cpp hooks.cpp
    inquiry.cpp mesh.cpp messages.cpp operation.cpp output.cpp returns.cpp runner.cpp settings.cpp setup.cpp
    shrink.cpp staging.cpp summer.cpp supervisor.cpp watch.cpp weight_relay.cpp
  USES crossdock_net crossdock_node crossdock_device crossdock_plan crossdock_base)
