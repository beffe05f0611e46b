// Stream-ordered device memory, and pinned host memory.

#include <array>
#include <cstdlib>
#include <cstring>
#include <utility>

#include "cuda/stand_in/calls.hpp"
#include "cuda/stand_in/devices.hpp"
#include "cuda/stand_in/memory.hpp"
#include "cuda/stand_in/streams.hpp"

struct CUmemPoolHandle_st {};

namespace stand_in {
namespace {

constexpr std::uint64_t kEveryGpu = ~std::uint64_t{0};

std::array<CUmemPoolHandle_st, 64> pools;

/// From the C heap, to the byte, so that AddressSanitizer guards both ends.
struct Block {
  Block(std::size_t bytes, std::size_t alignment) {
    require(posix_memalign(&memory, alignment, bytes) == 0, "the host is full", CUDA_ERROR_OUT_OF_MEMORY);
    std::memset(memory, kGarbage, bytes);
  }
  Block(const Block&) = delete;
  Block& operator=(const Block&) = delete;
  ~Block() { std::free(memory); }

  [[nodiscard]] std::byte* data() const { return static_cast<std::byte*>(memory); }

  void* memory = nullptr;
};

struct Pooled {
  Pooled(int gpu, std::size_t bytes) : charge(gpu, bytes), block(bytes, 256) {}

  Charge charge;
  Block block;
  bool freed = false;
};

const Region* regionStartingAt(std::uint64_t address, Region::Kind kind) {
  const auto found = regions().find(address);
  return found != regions().end() && found->second.kind == kind ? &found->second : nullptr;
}

Stream& streamForAllocation(CUstream handle) {
  Stream& stream = streamOf(handle);
  if (stream.capture) spoil(*stream.capture, CUDA_ERROR_NOT_SUPPORTED, "graphs that allocate are not modelled");
  checkUnsafeCall();
  return stream;
}

}  // namespace

DRIVER_FUNCTION(cuDeviceGetDefaultMemPool, 11020, CUmemoryPool* pool, CUdevice device) {
  checkDevice(device);
  *pool = &pools[device];
}

DRIVER_FUNCTION(cuMemAllocFromPoolAsync, 11020, CUdeviceptr* address, std::size_t bytes, CUmemoryPool pool,
                CUstream stream) {
  streamForAllocation(stream);
  require(pool != nullptr && bytes > 0, "no pool, or no bytes");
  const int gpu = static_cast<int>(pool - pools.data());
  const auto pooled = std::make_shared<Pooled>(gpu, bytes);
  *address = takeAddresses(bytes, 256);
  putRegion(*address, {Region::kPooled, bytes, pooled->block.data(), std::uint64_t{1} << gpu, pooled});
}

DRIVER_FUNCTION(cuMemFreeAsync, 11020, CUdeviceptr address, CUstream handle) {
  Stream& stream = streamForAllocation(handle);
  const Region* region = regionStartingAt(address, Region::kPooled);
  require(region != nullptr && !std::exchange(static_cast<Pooled*>(region->backing.get())->freed, true),
          "not the start of a live allocation");
  submit(stream, {.run = [address] {
           const std::lock_guard lock(mutex());
           eraseRegion(address);
         }});
}

DRIVER_FUNCTION(cuMemHostAlloc, 2020, void** pointer, std::size_t bytes, unsigned flags) {
  currentGpu();
  require(flags < 8 && bytes > 0, "unknown flags, or no bytes");
  mayWaitForDevices();
  const auto block = std::make_shared<Block>(bytes, 4096);
  *pointer = block->data();
  putRegion(addressOf(*pointer), {Region::kPinned, bytes, block->data(), kEveryGpu, block});
}

DRIVER_FUNCTION(cuMemFreeHost, 2000, void* pointer) {
  waitForDevice();
  require(regionStartingAt(addressOf(pointer), Region::kPinned) != nullptr, "not from cuMemHostAlloc");
  eraseRegion(addressOf(pointer));
}

DRIVER_FUNCTION(cuMemHostGetDevicePointer, 3020, CUdeviceptr* address, void* pointer, unsigned flags) {
  currentGpu();
  const Region* region = regionAt(addressOf(pointer));
  require(flags == 0 && region != nullptr && region->isHost(), "not pinned memory, or the flags are not 0");
  *address = addressOf(pointer);
}

}  // namespace stand_in
