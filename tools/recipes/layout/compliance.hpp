#pragma once

#include <string>
#include <vector>

#include "common/determinism/rules.hpp"
#include "recipes/layout/recipe.hpp"
#include "recipes/layout/rules.hpp"

namespace crossdock::tools {

/// Where a recipe stands against the determinism rules.
struct Compliance {
  std::vector<Violation> violations;
  /// The options that a file for Megatron-Bridge leaves to the Python recipe under it.
  std::vector<std::string> unchecked;
  /// They mend every violation, and pin the unchecked options and the variables that the rules would fill in.
  std::vector<std::string> overrides;
  /// Megatron's launch line takes no overrides, so for one the same is also given as flags to drop and variables to
  /// set.
  std::vector<std::string> removeFlags;
  std::vector<std::string> setVariables;
  std::vector<std::string> notes;
};

/// `inherited` counts for the variables that the recipe does not set.
[[nodiscard]] Compliance checkCompliance(const Recipe& recipe, const Environment& inherited);

/// If the recipe turns on Megatron's deterministic mode, adds the options that Megatron then refuses as broken rules.
void checkDeterministicMode(const Recipe& recipe, LayoutCheck& check);

/// An override that the recipe's own framework takes, whether the recipe has the key or not.
[[nodiscard]] std::string overrideFor(const Recipe& recipe, const std::string& path, const std::string& value);

}  // namespace crossdock::tools
