#pragma once

#include <cstddef>
#include <functional>
#include <string>
#include <string_view>
#include <vector>

namespace crossdock {

/// The ranks that build an exchange together. Any launcher can supply this; it is used during set-up only.
struct Group {
  int rank = 0;
  int size = 1;
  /// Copies `bytes` bytes from every rank's `mine` into every rank's `all`, in rank order. `bytes` is positive and
  /// equal on all ranks. It should throw, not hang, when a rank is missing. May be empty if `size` is 1.
  std::function<void(const void* mine, std::size_t bytes, void* all)> allGather{};
};

/// Every rank's `mine`, in rank order. Lengths may differ, up to 16 MiB each.
[[nodiscard]] std::vector<std::string> allGatherStrings(const Group& group, std::string_view mine);

}  // namespace crossdock
