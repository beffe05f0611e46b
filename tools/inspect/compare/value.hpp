#pragma once

// Logged values, which stay text so that no bit is lost on the way.

#include <cstdint>
#include <string_view>

namespace crossdock::tools {

enum class Notation : std::uint8_t {
  kText,
  kInteger,  ///< Of any size.
  kNotFinite,
  kShortReal,  ///< Too few digits to tell two neighbouring 32-bit floats apart.
  kFullReal,   ///< Nine significant digits or more, or hexadecimal.
};

[[nodiscard]] Notation notationOf(std::string_view text);

/// Numbers are the same if they read as the same bits, however they are written: 0.5 is 5E-01 and 0x1p-1, but 0.0 is
/// not -0.0. An integer is never rounded. NaN is the same as a NaN of its sign.
[[nodiscard]] bool sameValue(std::string_view a, std::string_view b);

}  // namespace crossdock::tools
