#pragma once

// What a training job needs in order to give the same bits twice. Every command, and Python, goes by this table.

#include <functional>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "common/input/environment.hpp"

namespace crossdock::tools {

/// Raised whenever a rule is added, dropped or changed.
inline constexpr int kDeterminismVersion = 1;

struct VariableRule {
  std::string_view name;
  std::string_view fill;      ///< What it is set to when unset. If empty, it is left unset.
  std::string_view repair;    ///< A value that complies.
  std::string_view accepted;  ///< In words.
  bool (*accepts)(std::string_view value, const Environment& environment);
  std::string_view reason;
};

/// An option of Megatron's that has to be off.
struct RecipeRule {
  std::string_view name;     ///< As a configuration spells it.
  std::string_view follows;  ///< The option whose value it takes when it is unset, if any.
  std::string_view reason;
};

[[nodiscard]] std::span<const VariableRule> variableRules();
[[nodiscard]] std::span<const RecipeRule> recipeRules();

struct Violation {
  std::string name;
  std::string value;
  std::string origin;
  std::string reason;
  std::string accepted;  ///< In words.
  std::string repair;    ///< A value of `name` that complies.

  /// All of the above, in one sentence.
  [[nodiscard]] std::string describe() const;
};

/// Values are compared as text. An unset variable breaks no rule.
[[nodiscard]] std::vector<Violation> variableViolations(const Environment& environment);
/// The rules' defaults for the variables that `environment` lacks.
[[nodiscard]] Environment missingDefaults(const Environment& environment);

struct RecipeSwitch {
  bool on = false;
  std::string origin{};
};

/// `lookUp` gives an option by its name in the rules, or nothing if the recipe leaves it unset or null.
[[nodiscard]] std::vector<Violation> recipeViolations(
    const std::function<std::optional<RecipeSwitch>(std::string_view name)>& lookUp);

/// A heading that names the rules' version, and a line for each violation.
[[nodiscard]] std::string describeViolations(std::span<const Violation> violations);

}  // namespace crossdock::tools
