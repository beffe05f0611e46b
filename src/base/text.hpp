#pragma once

#include <span>
#include <string>
#include <string_view>

namespace crossdock::base {

/// Without the blanks, line ends and no-break spaces around it.
[[nodiscard]] std::string_view trimmed(std::string_view text);
[[nodiscard]] std::string lowered(std::string_view text);

/// "rank 2", "ranks 0, 1 and 5", or the first few and a count of the rest.
[[nodiscard]] std::string listRanks(std::span<const int> ranks);

}  // namespace crossdock::base
