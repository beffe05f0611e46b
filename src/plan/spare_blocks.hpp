#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cstddef>
#include <mutex>
#include <new>
#include <utility>

namespace crossdock::plan {

/// The last few large tables that were freed. Malloc would return them to the system after every call, and the next
/// call would take hundreds of page faults.
///
/// Nobody ever waits for the lock, so a forked child cannot hang on it.
class SpareBlocks {
 public:
  static constexpr std::size_t kLeastBytes = std::size_t{32} << 10;
  static constexpr std::size_t kMostBytes = std::size_t{2} << 20;
  static constexpr std::size_t kBlocks = 12;

  [[nodiscard]] static constexpr bool keeps(std::size_t bytes) { return bytes >= kLeastBytes && bytes <= kMostBytes; }

  [[nodiscard]] void* take(std::size_t bytes) {
    bytes = std::bit_ceil(bytes);
    if (const std::unique_lock lock(mutex_, std::try_to_lock); lock) {
      const auto fits = [&](const Block& block) { return block.bytes == bytes; };
      if (const auto found = std::find_if(blocks_.begin(), blocks_.end(), fits); found != blocks_.end()) {
        std::rotate(found, found + 1, blocks_.end());
        return std::exchange(blocks_.back(), {}).memory;
      }
    }
    return ::operator new(bytes);
  }

  /// `bytes` is what was asked of take(). The oldest block makes room.
  void give(void* memory, std::size_t bytes) {
    if (const std::unique_lock lock(mutex_, std::try_to_lock); lock) {
      std::rotate(blocks_.begin(), blocks_.end() - 1, blocks_.end());
      memory = std::exchange(blocks_.front(), {memory, std::bit_ceil(bytes)}).memory;
    }
    ::operator delete(memory);
  }

  /// Frees every block, unless another thread is here just now. Returns the bytes freed.
  std::size_t clear() {
    std::size_t freed = 0;
    if (const std::unique_lock lock(mutex_, std::try_to_lock); lock) {
      for (const Block& block : std::exchange(blocks_, {})) {
        ::operator delete(block.memory);
        freed += block.bytes;
      }
    }
    return freed;
  }

 private:
  struct Block {
    void* memory;
    std::size_t bytes;
  };
  std::mutex mutex_;
  std::array<Block, kBlocks> blocks_{};  // Newest first, and empty ones last.
};

/// One for the process, since routes outlive their exchanges and die on any thread.
inline constinit SpareBlocks spareBlocks;

}  // namespace crossdock::plan
