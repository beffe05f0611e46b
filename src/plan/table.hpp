#pragma once

#include <cstdint>
#include <limits>
#include <memory>
#include <utility>
#include <vector>

namespace crossdock::plan {

/// Row and token numbers are 32-bit; byte offsets are always 64-bit.
inline constexpr std::int64_t kMaxRows = std::numeric_limits<std::int32_t>::max();

template <typename T>
struct NoFill : std::allocator<T> {
  template <typename U>
  struct rebind {
    using other = NoFill<U>;
  };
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
