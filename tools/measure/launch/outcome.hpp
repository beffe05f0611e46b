#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <variant>

#include "common/report.hpp"
#include "crossdock/error.hpp"

namespace crossdock::tools {

/// How a rank ended.
using Outcome = std::variant<Report, Error>;

[[nodiscard]] std::string encodeOutcome(const Outcome& outcome);
/// Nothing if the bytes are cut short or malformed.
[[nodiscard]] std::optional<Outcome> decodeOutcome(std::string_view bytes);

}  // namespace crossdock::tools
