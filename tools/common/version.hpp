#pragma once

#include <array>
#include <compare>
#include <optional>
#include <string>
#include <string_view>

namespace crossdock::tools {

/// A release's number. Parts that are not given count as 0.
struct Version {
  std::array<int, 3> parts{};

  /// Reads the number at the start of "2.30.4", "v2.5" or "3.3.0g".
  [[nodiscard]] static std::optional<Version> parse(std::string_view text);
  /// "2.30.4" or "2.5".
  [[nodiscard]] std::string text() const;

  // NOLINTNEXTLINE(modernize-use-nullptr): clang-tidy 14 takes the 0 in the generated code for a pointer.
  friend auto operator<=>(const Version&, const Version&) = default;
};

}  // namespace crossdock::tools
