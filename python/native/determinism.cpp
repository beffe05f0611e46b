#include <nanobind/stl/map.h>
#include <nanobind/stl/string.h>

#include "bindings.hpp"
#include "common/determinism/rules.hpp"

namespace crossdock::python {
namespace {

nb::list optionNames() {
  nb::list names;
  for (const tools::RecipeRule& rule : tools::recipeRules()) {
    names.append(std::string(rule.name));
    if (!rule.follows.empty()) names.append(std::string(rule.follows));
  }
  return names;
}

nb::tuple check(const std::map<std::string, bool>& options) {
  const tools::Environment environment = tools::processEnvironment();
  std::vector<tools::Violation> violations = tools::recipeViolations([&](std::string_view name) {
    const auto option = options.find(std::string(name));
    return option == options.end() ? std::nullopt : std::optional(tools::RecipeSwitch{option->second, "the config"});
  });
  for (tools::Violation& violation : tools::variableViolations(environment)) violations.push_back(std::move(violation));

  nb::dict defaults;
  for (const auto& [name, value] : tools::missingDefaults(environment)) defaults[name.c_str()] = value.text;
  // A variable's value need not be UTF-8.
  const std::string message = violations.empty() ? "" : tools::describeViolations(violations);
  return nb::make_tuple(nb::bytes(message.data(), message.size()).attr("decode")("utf-8", "replace"), defaults);
}

}  // namespace

void bindDeterminism(nb::module_& module) {
  module.def("determinism_options", optionNames);
  module.def("check_determinism", check);
}

}  // namespace crossdock::python
