find_package(hwy REQUIRED)

crossdock_test(crossdock-device-tests
  LABEL device
  SOURCES kernels_test.cpp reference.cpp rows_test.cpp
  USES crossdock_device crossdock_base hwy::hwy)
