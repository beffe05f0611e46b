#pragma once

// Runs a kernel's blocks and threads. Only the thread that plays the GPU comes here, but for the list of kernels.

#include <cstddef>
#include <cstdint>
#include <string_view>

namespace stand_in {

struct Kernel {
  const char* name;
  std::size_t argumentBytes;
  int maxThreads;
  void (*body)(const void* arguments);
};

/// Called as the library loads. Returns true.
bool listKernel(const Kernel& kernel);
[[nodiscard]] const Kernel* findKernel(std::string_view name);

/// Runs the blocks one after another, and the threads of each in turns, all in an order that depends on `seed`.
void runGrid(const Kernel& kernel, int gpu, unsigned blocks, unsigned threads, const void* arguments,
             std::uint64_t seed);

// ---- For the running kernel

struct Index {
  unsigned x;
};
inline Index threadIdx;
inline Index blockIdx;
inline Index blockDim;
inline Index gridDim;

/// Where the CPU finds what the GPU has at `address`. Null stays null.
[[nodiscard]] void* follow(std::uint64_t address);

/// Waits for the block's other live threads, and counts the votes. All must come from one line of the source.
int meetBlock(bool vote, int line);

enum class Collective : std::uint8_t { kSync, kBallot, kMatch, kShuffle };
/// Waits for the live lanes in `mask`.
std::uint64_t meetWarp(Collective kind, unsigned mask, std::uint64_t value, int sourceLane);

}  // namespace stand_in
