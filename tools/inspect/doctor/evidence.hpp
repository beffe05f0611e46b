#pragma once

// Everything that the checks judge, gathered once.

#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "common/machine/machine.hpp"
#include "common/machine/nccl_conf.hpp"
#include "inspect/doctor/doctor.hpp"
#include "inspect/doctor/libraries.hpp"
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

  [[nodiscard]] std::optional<Need> rdma() const { return efa ? efa : verbs; }
  /// On EFA, GIN runs through the plugin, which needs GDRCopy.
  [[nodiscard]] std::optional<Need> gdrcopy() const { return efa ? gin : std::nullopt; }
};

/// What a Python interpreter really gets, found by running it.
struct Interpreter {
  std::string program;
  /// Where these two would come from, and the copies that are ours. Neither has been run to learn that.
  Answer deepEp{}, deepEpCpp{};
  Answer native{};   ///< Of importing Crossdock's extension.
  Answer adapter{};  ///< Of importing deep_ep, which is tried only if it is ours.
  std::vector<std::pair<std::string, Answer>> modules{};

  [[nodiscard]] bool started() const { return deepEp.done() || deepEp.fate == Fate::kFailed; }
};

/// Each member is made from those above it.
struct Evidence {
  explicit Evidence(DoctorFlags given);

  DoctorFlags flags;
  double loadSeconds, importSeconds;
  std::optional<Profile> profile;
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
  [[nodiscard]] std::optional<Version> versionOf(std::string_view component) const;
  [[nodiscard]] std::optional<Need> needFor(const Library& library) const;
};

[[nodiscard]] Interpreter askInterpreter(const std::string& program, const Evidence& evidence);

}  // namespace crossdock::tools::doctor
