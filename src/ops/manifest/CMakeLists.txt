target_sources(crossdock_ops PRIVATE
  batch_script.cpp commands.cpp data_prep.cpp deployment.cpp instances.cpp pods.cpp ray_cluster.cpp tcpxo.cpp)
