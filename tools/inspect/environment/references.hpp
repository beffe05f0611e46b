#pragma once

// The ${NAME} references in a profile's text.

#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "common/input/environment.hpp"

namespace crossdock::tools {

struct Expansion {
  std::string text{};
  std::string missing{};  ///< The first variable that is unset or empty. `text` is then of no use.
  bool secret = false;    ///< A secret went into `text`.
};

/// Replaces ${NAME} by that variable's value, and $$ by $. Any other dollar sign stands for itself. `secrets`
/// names the variables that hold one although isSecret() cannot tell.
[[nodiscard]] Expansion expandReferences(std::string_view text, const Environment& environment,
                                         const std::set<std::string>& secrets = {});
/// The names that `text` refers to.
[[nodiscard]] std::vector<std::string_view> referencesIn(std::string_view text);
/// The text that expands to exactly `text`.
[[nodiscard]] std::string withoutReferences(std::string_view text);

}  // namespace crossdock::tools
