#pragma once

// The job's environment on this node.

#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "common/determinism/rules.hpp"
#include "common/input/environment.hpp"
#include "inspect/environment/profile.hpp"

namespace crossdock::tools {

/// How the origin of a discovered value ends.
inline constexpr std::string_view kFoundOnNode = "found on this node";

struct EnvironmentRequest {
  std::optional<Profile> profile{};
  std::vector<std::string> scripts{};  ///< Shell scripts to source, in order.
  bool deterministic = false;
  std::string root = "/";  ///< Discovery reads the machine's files under this directory.
};

struct Resolved {
  Environment environment{};  ///< All of it, with what was inherited.
  /// The variables that the profile, the scripts or the rules speak of, whoever's value won.
  std::set<std::string> managed{};
  std::set<std::string> secrets{};   ///< Those that hold a secret, even one taken from another variable.
  std::vector<std::string> notes{};  ///< What was overruled, not found or left out.
  std::vector<Violation> violations{};
};

/// The user's value wins over a script's, that over what is discovered, that over the profile's, and that over the
/// determinism rules' default. Path lists are joined instead. Throws kInvalidArgument if a script fails.
[[nodiscard]] Resolved resolveEnvironment(const Environment& inherited, const EnvironmentRequest& request);

struct ScriptResult {
  /// The exported variables that it changed; without a value, those that it unset.
  std::map<std::string, std::optional<std::string>> changes{};
  std::string output{};  ///< The end of what it printed, without the values of secrets.
};

/// Sources the script in a child bash that starts with `environment`. Throws kInvalidArgument if it cannot be read,
/// fails, or outlasts `seconds`, and kUnavailable if there is no bash.
[[nodiscard]] ScriptResult sourceScript(const std::string& path, const Environment& environment, double seconds = 60);

}  // namespace crossdock::tools
