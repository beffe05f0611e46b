#pragma once

#include <cstddef>
#include <optional>
#include <span>
#include <string>
#include <string_view>

namespace crossdock::tools {

/// How many characters have to be added, dropped, replaced or swapped with a neighbour to turn `a` into `b`.
[[nodiscard]] std::size_t editDistance(std::string_view a, std::string_view b);

/// The one of `names` that a flag or dotted key is a slip of the finger away from, unless it is one of them itself.
[[nodiscard]] std::optional<std::string> misspeltName(std::string_view name, std::span<const std::string> names);

}  // namespace crossdock::tools
