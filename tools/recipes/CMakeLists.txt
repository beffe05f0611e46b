crossdock_tool(crossdock_tools_recipes USES crossdock_tools_inspect SOURCES
  card/bridge_card.cpp card/card.cpp card/check.cpp card/privacy.cpp card/prose.cpp card/record.cpp
  layout/compliance.cpp layout/draft.cpp layout/fields.cpp layout/inheritance.cpp layout/interpolation.cpp
  layout/launch.cpp layout/layout.cpp layout/megatron_flags.cpp layout/nearest.cpp layout/nemo_cluster.cpp
  layout/overrides.cpp
  layout/pipeline.cpp layout/recipe.cpp layout/resolve.cpp layout/rules.cpp layout/traffic.cpp
  manifest/batch_script.cpp  manifest/data_prep.cpp manifest/deployment.cpp manifest/instances.cpp
  manifest/pods.cpp manifest/ray_cluster.cpp manifest/tcpxo.cpp
  shell/arithmetic.cpp shell/commands.cpp shell/conditions.cpp shell/doubt.cpp shell/expansion.cpp shell/programs.cpp
  shell/script.cpp shell/syntax.cpp)
