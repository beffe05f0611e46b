#pragma once

// Subcommands describe themselves as data, so that only main.cpp has to compile CLI11.

#include <functional>
#include <string>
#include <vector>

#include "ops/input/settings.hpp"
#include "ops/launch/plan.hpp"
#include "ops/report.hpp"
#include "ops/workload/workload.hpp"

namespace crossdock::cli {

/// Values stay text until src/ops reads them, by the same rules as the variables that can stand in for them.
struct Option {
  const char* group;
  const char* name;
  const char* valueName;
  const char* help;
  ops::Flag* value;
};

struct Command {
  std::string name;
  std::string summary;
  std::string footer;
  std::vector<Option> options;
  /// Owns what the options point to. `json` says which form of the report is printed.
  std::function<ops::ExitCode(bool json, const ops::Publish&)> run;
};

[[nodiscard]] Command probeCommand();
[[nodiscard]] Command benchCommand();

/// The options of every command that runs a workload on a job, and the help text that goes with them.
[[nodiscard]] std::vector<Option> workloadOptions(ops::JobFlags& job, ops::WorkloadFlags& workload);
[[nodiscard]] std::string workloadFooter();

}  // namespace crossdock::cli
