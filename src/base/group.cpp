#include "crossdock/group.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <cstdint>

#include "crossdock/error.hpp"

namespace crossdock {

std::vector<std::string> allGatherStrings(const Group& group, std::string_view mine) {
  constexpr std::uint64_t kMaxLength = 16 << 20;
  if (group.size == 1) return {std::string(mine)};

  const std::uint64_t length = mine.size();
  std::vector<std::uint64_t> lengths(group.size);
  group.allGather(&length, sizeof length, lengths.data());
  const auto longest = std::max_element(lengths.begin(), lengths.end());
  if (*longest > kMaxLength) {
    const auto rank = static_cast<int>(longest - lengths.begin());
    throw Error(ErrorCode::kInvalidArgument,
                fmt::format("rank {} offers {} bytes to an all-gather, over the limit of {}; check that all ranks are "
                            "in the same collective call",
                            rank, *longest, kMaxLength),
                {rank});
  }

  std::vector<std::string> strings(group.size);
  if (*longest == 0) return strings;
  std::string padded(mine);
  padded.resize(*longest);
  std::string all(padded.size() * strings.size(), '\0');
  group.allGather(padded.data(), padded.size(), all.data());
  for (std::size_t rank = 0; rank < strings.size(); ++rank) strings[rank] = all.substr(rank * *longest, lengths[rank]);
  return strings;
}

}  // namespace crossdock
