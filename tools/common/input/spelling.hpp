#pragma once

#include <cstddef>
#include <optional>
#include <span>
#include <string>
#include <string_view>

namespace crossdock::tools {

/// The first of `names` that is the fewest edits from `word`, if that is at most `limit`. An edit adds, drops or
/// replaces a character, or swaps two neighbours.
[[nodiscard]] std::optional<std::string> nearestName(std::string_view word, std::span<const std::string> names,
                                                     std::size_t limit);

/// The one of `names` that a flag or dotted key is a slip of the finger away from, unless it is one of them itself.
[[nodiscard]] std::optional<std::string> misspeltName(std::string_view name, std::span<const std::string> names);

}  // namespace crossdock::tools
