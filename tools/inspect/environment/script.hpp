#pragma once

#include <chrono>
#include <map>
#include <optional>
#include <string>

#include "common/input/environment.hpp"

namespace crossdock::tools {

struct ScriptResult {
  /// The exported variables that it changed; without a value, those that it unset.
  std::map<std::string, std::optional<std::string>> changes{};
  std::string output{};  ///< The end of what it printed, without the values of secrets.
};

/// Sources the script in a child bash that starts with `environment`. Throws kInvalidArgument if it cannot be read,
/// fails, or outlasts `patience`, and kUnavailable if there is no bash.
[[nodiscard]] ScriptResult sourceScript(const std::string& path, const Environment& environment,
                                        std::chrono::milliseconds patience = std::chrono::minutes(1));

}  // namespace crossdock::tools
