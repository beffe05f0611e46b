#pragma once

#include <string>
#include <type_traits>
#include <vector>

#include "crossdock/group.hpp"

namespace crossdock::tools {

/// Every rank's `mine`, end to end in rank order. It is not empty, and equally long on all ranks.
template <typename T>
[[nodiscard]] std::vector<T> gatherArrays(const Group& group, const std::vector<T>& mine) {
  static_assert(std::is_trivially_copyable_v<T>);
  if (group.size == 1) return mine;
  std::vector<T> all(mine.size() * group.size);
  group.allGather(mine.data(), mine.size() * sizeof(T), all.data());
  return all;
}

template <typename T>
[[nodiscard]] std::vector<T> gather(const Group& group, const T& mine) {
  return gatherArrays(group, std::vector<T>{mine});
}

/// The messages that are not empty, in rank order.
[[nodiscard]] inline std::vector<std::string> gatherMessages(const Group& group, const std::string& mine) {
  std::vector<std::string> all = allGatherStrings(group, mine);
  std::erase(all, "");
  return all;
}

/// Returns once every rank has called it.
inline void meet(const Group& group) { static_cast<void>(gather(group, char{})); }

}  // namespace crossdock::tools
