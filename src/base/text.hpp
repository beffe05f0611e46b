#pragma once

#include <span>
#include <string>

namespace crossdock::base {

/// "rank 2", "ranks 0, 1 and 5", or the first few and a count of the rest.
[[nodiscard]] std::string listRanks(std::span<const int> ranks);

}  // namespace crossdock::base
