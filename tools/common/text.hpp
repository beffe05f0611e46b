#pragma once

// Words and numbers, as people type and read them.

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "hooks/system.hpp"

namespace crossdock::tools {

/// Throws kInvalidArgument.
[[noreturn]] void rejectInput(const std::string& message);

using hooks::trimmed;
/// Only the letters and digits, in lower case, so that "Expert 0" equals "expert_0".
[[nodiscard]] std::string folded(std::string_view text);
/// In quotes, with control characters escaped and a long tail cut off.
[[nodiscard]] std::string inQuotes(std::string_view text);
[[nodiscard]] std::string joined(std::span<const std::string> parts, std::string_view separator);

/// These take the whole text, in decimal, or return nothing. A real number is finite.
[[nodiscard]] std::optional<std::int64_t> parseInteger(std::string_view text);
[[nodiscard]] std::optional<double> parseReal(std::string_view text);

/// "1 node" or "3 nodes".
[[nodiscard]] std::string counted(std::int64_t count, std::string_view noun);
/// "512 B" or "1.5 MiB".
[[nodiscard]] std::string formatBytes(double bytes);
/// "rank 2" or "ranks 0-3, 7". `ranks` ascend.
[[nodiscard]] std::string formatRanks(std::span<const int> ranks);

enum class Align : std::uint8_t { kLeft, kRight };
/// Indented lines whose columns line up.
[[nodiscard]] std::string formatTable(const std::vector<std::vector<std::string>>& rows, Align align = Align::kLeft);

}  // namespace crossdock::tools
