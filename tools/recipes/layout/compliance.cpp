#include "recipes/layout/compliance.hpp"

#include <fmt/core.h>

#include <algorithm>

#include "common/text.hpp"
#include "recipes/layout/megatron_flags.hpp"

namespace crossdock::tools {
namespace {

/// On if any of the places that can set it says so.
std::optional<RecipeSwitch> switchOf(const Recipe& recipe, std::string_view option) {
  std::optional<RecipeSwitch> found;
  for (const std::string& path : switchPaths(option, recipe.dialect)) {
    const Node* node = recipe.valueAt(path);
    if (node != nullptr && (!found || !found->on)) found = {node->boolean(), node->place().describe()};
  }
  return found;
}

std::vector<Violation> optionViolations(const Recipe& recipe) {
  return recipeViolations([&](std::string_view option) { return switchOf(recipe, option); });
}

/// Also as null.
bool isWritten(const Recipe& recipe, std::string_view option) {
  const std::vector<std::string> paths = switchPaths(option, recipe.dialect);
  return std::ranges::any_of(paths, [&](const std::string& path) { return recipe.config.findPath(path) != nullptr; });
}

bool isLeftOpen(const Recipe& recipe, const RecipeRule& rule) {
  if (recipe.dialect != Dialect::kBridge || switchOf(recipe, rule.name)) return false;
  if (rule.follows.empty()) return !isWritten(recipe, rule.name);
  const auto followed = switchOf(recipe, rule.follows);
  // If that is on, it is a violation.
  return !(followed && followed->on) && !(isWritten(recipe, rule.name) && isWritten(recipe, rule.follows));
}

void mendOption(Compliance& compliance, const Recipe& recipe, const std::string& option) {
  const std::vector<std::string> paths = switchPaths(option, recipe.dialect);
  const bool isSet = switchOf(recipe, option).has_value();
  for (const std::string& path : paths) {
    const Node* node = recipe.valueAt(path);
    if (isSet ? node != nullptr && node->boolean() : path == paths.front()) {
      compliance.overrides.push_back(overrideFor(recipe, path, "false"));
    }
  }
  if (recipe.dialect != Dialect::kMegatronFlags) return;
  if (isSet) compliance.removeFlags.push_back(flagOf(option));
  for (const RecipeRule& rule : recipeRules()) {
    // Without its own flag, the option would follow this one.
    const auto followed = rule.name == option && !rule.follows.empty() ? switchOf(recipe, rule.follows) : std::nullopt;
    if (followed && followed->on) compliance.removeFlags.push_back(flagOf(rule.follows));
  }
}

void setVariable(Compliance& compliance, const Recipe& recipe, const std::string& name, const std::string& value) {
  // Ray takes only strings for its workers' variables.
  const bool needsQuotes = recipe.dialect == Dialect::kNemoRl && parseInteger(value);
  compliance.overrides.push_back(
      overrideFor(recipe, variablesPath(recipe.dialect) + '.' + name, needsQuotes ? '"' + value + '"' : value));
  if (isLaunchLine(recipe.dialect)) compliance.setVariables.push_back(name + '=' + value);
}

}  // namespace

std::string overrideFor(const Recipe& recipe, const std::string& path, const std::string& value) {
  const bool adds = recipe.dialect != Dialect::kMegatronFlags && recipe.config.findPath(path) == nullptr;
  return fmt::format("{}{}={}", adds ? "++" : "", path, value);
}

void checkDeterministicMode(const Recipe& recipe, LayoutCheck& check) {
  const auto mode = switchOf(recipe, "deterministic_mode");
  if (!mode || !mode->on) return;
  const std::vector<Violation> violations = optionViolations(recipe);
  if (violations.empty()) check.passed.emplace_back("deterministic_mode");
  for (const Violation& violation : violations) {
    if (violation.name == "moe_router_aux_loss_fusion") {
      check.skipped.push_back({"deterministic_mode",
                               "depends on the versions: Megatron-Core 0.21 takes a fused auxiliary loss only if "
                               "Transformer Engine has a deterministic one"});
    } else {
      check.broken.push_back({"deterministic_mode", violation.describe()});
    }
  }
}

Compliance checkCompliance(const Recipe& recipe, const Environment& inherited) {
  Compliance compliance;
  compliance.violations = optionViolations(recipe);
  for (const Violation& violation : compliance.violations) mendOption(compliance, recipe, violation.name);
  for (const RecipeRule& rule : recipeRules()) {
    if (isLeftOpen(recipe, rule)) mendOption(compliance, recipe, compliance.unchecked.emplace_back(rule.name));
  }

  Environment environment = recipe.variables;
  for (const auto& [name, value] : inherited) {
    // What a script unsets is null in its config.
    const bool mentioned = isLaunchLine(recipe.dialect) && recipe.config.findPath("env_vars." + name) != nullptr;
    if (!mentioned) environment.emplace(name, value);
  }
  for (Violation& violation : variableViolations(environment)) {
    setVariable(compliance, recipe, violation.name, violation.repair);
    compliance.violations.push_back(std::move(violation));
  }
  for (const auto& [name, value] : missingDefaults(environment)) setVariable(compliance, recipe, name, value.text);

  for (const Violation& hidden : variableViolations(inherited)) {
    if (!recipe.variables.contains(hidden.name)) continue;
    compliance.notes.push_back(
        fmt::format("this shell's {} is {}, which breaks the rules if it wins over the recipe's; unset it", hidden.name,
                    inQuotes(hidden.value)));
  }
  return compliance;
}

}  // namespace crossdock::tools
