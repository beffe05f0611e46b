#pragma once

#include <cstdint>
#include <limits>
#include <memory>
#include <utility>
#include <vector>

#include "plan/spare_blocks.hpp"

#if defined(__SANITIZE_ADDRESS__)
#define CROSSDOCK_ASAN
#elif defined(__has_feature)
#if __has_feature(address_sanitizer)
#define CROSSDOCK_ASAN
#endif
#endif

namespace crossdock::plan {

/// Row and token numbers are 32-bit; byte offsets are always 64-bit.
inline constexpr std::int64_t kMaxRows = std::numeric_limits<std::int32_t>::max();

template <typename T>
struct NoFill : std::allocator<T> {
  template <typename U>
  struct rebind {
    using other = NoFill<U>;
  };
#ifndef CROSSDOCK_ASAN                              // Spare blocks would hide overruns and stale pointers from it.
  static constexpr std::size_t kBytes = sizeof(T);  // NOLINT(bugprone-sizeof-expression): some tables hold pointers.
  [[nodiscard]] T* allocate(std::size_t count) {
    if (!SpareBlocks::keeps(count * kBytes)) return std::allocator<T>::allocate(count);
    return static_cast<T*>(spareBlocks.take(count * kBytes));
  }
  void deallocate(T* memory, std::size_t count) {
    if (!SpareBlocks::keeps(count * kBytes)) return std::allocator<T>::deallocate(memory, count);
    spareBlocks.give(memory, count * kBytes);
  }
#endif
  template <typename U>
  void construct(U* place) {
    ::new (static_cast<void*>(place)) U;
  }
  template <typename U, typename Argument>
  void construct(U* place, Argument&& argument) {
    ::new (static_cast<void*>(place)) U(std::forward<Argument>(argument));
  }
};

/// A vector whose resize leaves new elements unset, for per-slot tables that are about to be filled anyway.
template <typename T>
using Table = std::vector<T, NoFill<T>>;

}  // namespace crossdock::plan
