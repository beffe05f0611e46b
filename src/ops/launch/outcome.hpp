#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <variant>

#include "crossdock/error.hpp"
#include "ops/report.hpp"

namespace crossdock::ops {

/// How a rank ended.
using Outcome = std::variant<Report, Error>;

[[nodiscard]] std::string encodeOutcome(const Outcome& outcome);
/// Nothing if the bytes are cut short or malformed.
[[nodiscard]] std::optional<Outcome> decodeOutcome(std::string_view bytes);

}  // namespace crossdock::ops
