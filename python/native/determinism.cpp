#include <nanobind/stl/map.h>
#include <nanobind/stl/string.h>

#include "bindings.hpp"
#include "ops/determinism/rules.hpp"

namespace crossdock::python {
namespace {

nb::list optionNames() {
  nb::list names;
  for (const ops::RecipeRule& rule : ops::recipeRules()) {
    names.append(std::string(rule.name));
    if (!rule.follows.empty()) names.append(std::string(rule.follows));
  }
  return names;
}

nb::tuple check(const std::map<std::string, bool>& options) {
  const ops::Environment environment = ops::processEnvironment();
  std::vector<ops::Violation> violations = ops::recipeViolations([&](std::string_view name) {
    const auto option = options.find(std::string(name));
    return option == options.end() ? std::nullopt : std::optional(ops::RecipeSwitch{option->second, "the config"});
  });
  for (ops::Violation& violation : ops::variableViolations(environment)) violations.push_back(std::move(violation));

  nb::dict defaults;
  for (const auto& [name, value] : ops::missingDefaults(environment)) defaults[name.c_str()] = value.text;
  // A variable's value need not be UTF-8.
  const std::string message = violations.empty() ? "" : ops::describeViolations(violations);
  return nb::make_tuple(nb::bytes(message.data(), message.size()).attr("decode")("utf-8", "replace"), defaults);
}

}  // namespace

void bindDeterminism(nb::module_& module) {
  module.def("determinism_options", optionNames);
  module.def("check_determinism", check);
}

}  // namespace crossdock::python
