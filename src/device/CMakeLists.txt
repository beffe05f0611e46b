find_package(hwy 1.0.3 REQUIRED)

crossdock_layer(crossdock_device
  SOURCES cpu.cpp kernels.cpp rows.cpp store_tuner.cpp transforms.cpp
  USES crossdock_base hwy::hwy)
