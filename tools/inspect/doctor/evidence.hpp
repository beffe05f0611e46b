#pragma once

// Everything that the checks judge, gathered once.

#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "common/machine/machine.hpp"
#include "common/machine/nccl_conf.hpp"
#include "inspect/doctor/libraries.hpp"
#include "inspect/doctor/python.hpp"
#include "inspect/environment/resolve.hpp"

namespace crossdock::tools::doctor {

/// Why something has to be there, and how bad it is if it is not.
struct Need {
  Severity severity;
  std::string by;  ///< Such as "profile aws-efa".
};

/// What the profile, the variables and the hardware call for. What nothing calls for may be absent.
struct Needs {
  std::optional<Need> efa, verbs, tcp;
  std::optional<LinkLayer> layer;  ///< For verbs, if the profile says which.
  std::optional<Need> gin;
  int ginType = 0;

  /// On EFA, GIN runs through the plugin, which needs GDRCopy.
  [[nodiscard]] std::optional<Need> gdrcopy() const { return efa ? gin : std::nullopt; }
};

struct Request {
  EnvironmentRequest environment{};
  std::vector<std::string> libraries{};  ///< The job's own, which it loads before the rest.
  double loadSeconds = 0;
  bool image = false;  ///< Judge the software alone, and not the node that it is on.
  PythonRequest python{};
};

struct Evidence {
  explicit Evidence(const Request& request);

  std::optional<Profile> profile;
  bool deterministic;
  bool image;
  Machine machine;
  Environment inherited;
  Resolved resolved;  ///< With the profile applied, as `crossdock run` would.
  NcclConf conf;
  Environment environment;  ///< The same, and what NCCL adds from its files.
  VariableValues values;    ///< The same without origins.
  Needs needs;
  Search search;
  Libraries libraries;
  std::map<std::string, Answer> trials;  ///< Of a link, by the family of each provider that is needed.
  std::vector<VariableProblem> problems;
  std::vector<Interpreter> interpreters;

  [[nodiscard]] std::string_view value(const std::string& name) const { return valueOf(values, name); }
  /// NAME=value, and its origin if that is not the user's environment.
  [[nodiscard]] std::string show(const std::string& name) const;
  /// Nothing if it is absent or does not tell.
  [[nodiscard]] std::optional<Version> versionOf(Component component) const;
  [[nodiscard]] std::optional<Need> needFor(const Library& library) const;
};

}  // namespace crossdock::tools::doctor
