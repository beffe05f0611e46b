// Devices and their primary contexts.

#include "cuda/stand_in/devices.hpp"

#include <array>
#include <cstdio>
#include <cstring>

#include "cuda/stand_in/calls.hpp"
#include "cuda/stand_in/settings.hpp"

struct CUctx_st {
  bool retained;
};

namespace stand_in {
namespace {

std::array<CUctx_st, 64> contexts;

// Plain data, so that calls made while a thread is being torn down still find it.
thread_local std::array<CUcontext, 32> contextStack;
thread_local std::size_t contextDepth = 0;

int attributeOf(CUdevice_attribute attribute) {
  const Settings& machine = settings();
  switch (attribute) {
    case CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT:
      return machine.sms;
    case CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_BLOCK:
      return 1024;
    case CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_MULTIPROCESSOR:
      return 2048;
    case CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE:
      return 1 << 16;
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR:
      return machine.capability / 10;
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR:
      return machine.capability % 10;
    case CU_DEVICE_ATTRIBUTE_UNIFIED_ADDRESSING:
    case CU_DEVICE_ATTRIBUTE_CAN_MAP_HOST_MEMORY:
    case CU_DEVICE_ATTRIBUTE_STREAM_PRIORITIES_SUPPORTED:
    case CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED:
    case CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED:
    case CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED:
      return 1;
    case CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_FABRIC_SUPPORTED:
      return machine.fabric.empty() ? 0 : 1;
    case CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_SUPPORTED:
    case CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED:
      return machine.gpuDirect ? 1 : 0;
    case CU_DEVICE_ATTRIBUTE_DMA_BUF_SUPPORTED:
      return machine.dmabuf ? 1 : 0;
    case CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WRITES_ORDERING:
      return machine.writesOrdering;
    default:
      refuse(CUDA_ERROR_INVALID_VALUE, "attribute " + std::to_string(attribute) + " is not modelled");
  }
}

}  // namespace

int checkDevice(int gpu) {
  require(gpu >= 0 && gpu < static_cast<int>(std::min(settings().visible.size(), contexts.size())), "no such device",
          CUDA_ERROR_INVALID_DEVICE);
  return settings().visible[gpu];
}

int currentGpu() {
  require(contextDepth > 0, "this thread has no current context", CUDA_ERROR_INVALID_CONTEXT);
  return static_cast<int>(contextStack[contextDepth - 1] - contexts.data());
}

CUcontext contextOf(int gpu) { return &contexts[gpu]; }

std::uint64_t hostId() { return std::hash<std::string>{}(settings().host); }

DRIVER_FUNCTION(cuDriverGetVersion, 2020, int* version) { *version = settings().driverVersion; }

DRIVER_FUNCTION(cuDeviceGetCount, 2000, int* count) { *count = static_cast<int>(settings().visible.size()); }

DRIVER_FUNCTION(cuDeviceGet, 2000, CUdevice* device, int index) {
  checkDevice(index);
  *device = index;
}

DRIVER_FUNCTION(cuDeviceGetName, 2000, char* name, int size, CUdevice device) {
  checkDevice(device);
  std::snprintf(name, size, "CPU stand-in for a GPU");
}

DRIVER_FUNCTION(cuDeviceGetAttribute, 2000, int* value, CUdevice_attribute attribute, CUdevice device) {
  checkDevice(device);
  *value = attributeOf(attribute);
}

DRIVER_FUNCTION(cuDeviceGetUuid, 11040, CUuuid* uuid, CUdevice device) {
  const std::array<std::uint64_t, 2> words{hostId(), static_cast<std::uint64_t>(checkDevice(device))};
  std::memcpy(uuid->bytes, words.data(), sizeof uuid->bytes);
}

DRIVER_FUNCTION(cuDeviceGetPCIBusId, 4010, char* id, int size, CUdevice device) {
  std::snprintf(id, size, "0000:%02X:00.0", 0xA0 + checkDevice(device));
}

/// As on real machines, a device is not its own peer.
DRIVER_FUNCTION(cuDeviceCanAccessPeer, 4000, int* can, CUdevice device, CUdevice peer) {
  *can = settings().arePeers(checkDevice(device), checkDevice(peer)) && device != peer ? 1 : 0;
}

DRIVER_FUNCTION(cuDevicePrimaryCtxRetain, 7000, CUcontext* context, CUdevice device) {
  checkDevice(device);
  *context = &contexts[device];
  contexts[device].retained = true;
}

DRIVER_FUNCTION(cuCtxPushCurrent, 4000, CUcontext context) {
  require(context != nullptr && context->retained, "no such context", CUDA_ERROR_INVALID_CONTEXT);
  if (contextDepth == contextStack.size()) die("contexts are pushed and never popped");
  contextStack[contextDepth++] = context;
}

DRIVER_FUNCTION(cuCtxPopCurrent, 4000, CUcontext* context) {
  *context = &contexts[currentGpu()];
  --contextDepth;
}

DRIVER_FUNCTION(cuCtxGetStreamPriorityRange, 5050, int* least, int* greatest) {
  currentGpu();
  if (least != nullptr) *least = 0;
  if (greatest != nullptr) *greatest = -5;
}

}  // namespace stand_in
