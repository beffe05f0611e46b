#pragma once

// Subcommands describe themselves as data, so that only main.cpp has to compile CLI11.

#include <functional>
#include <memory>
#include <string>
#include <variant>
#include <vector>

#include "common/input/settings.hpp"
#include "common/ranks/plan.hpp"
#include "common/report.hpp"
#include "measure/workload/workload.hpp"

namespace crossdock::tools::cli {

/// Values stay text until a command reads them, by the same rules as the variables that can stand in for them.
struct Option {
  const char* group;
  const char* name;  ///< Without leading dashes, it names a positional argument.
  const char* valueName;
  const char* help;
  /// The last value given, a switch that takes no value, or every value given.
  std::variant<Flag*, bool*, std::vector<std::string>*> value;
  bool required = false;
};

/// Receives the words after `--`, untouched. A command without it takes none.
struct PassedOn {
  std::vector<std::string>* words = nullptr;
  const char* usage = "[-- MEGATRON_FLAG...]";
};

struct Command {
  std::string name;
  std::string summary;
  std::string footer;
  std::vector<Option> options;
  /// Owns what the options point to. `json` says which form of the report is printed. It either publishes a report
  /// or throws, and the exception is then reported. The result is the exit status, whether ExitCode names it or not.
  std::function<ExitCode(bool json, const Publish&)> run;
  PassedOn passedOn{};
  /// A command with these has no options and no `run`.
  std::vector<Command> subcommands{};
};

/// Command::run, for a command that returns its report.
template <typename Flags>
auto publishing(std::shared_ptr<Flags> flags, Report (*command)(const Flags&)) {
  return [flags = std::move(flags), command](bool /*json*/, const Publish& publish) {
    const Report report = command(*flags);
    publish(report);
    return report.exit;
  };
}

[[nodiscard]] Command probeCommand();
[[nodiscard]] Command benchCommand();
[[nodiscard]] Command balanceCommand();
[[nodiscard]] Command doctorCommand();
[[nodiscard]] Command envCommand();
[[nodiscard]] Command runCommand();
[[nodiscard]] Command compareCommand();
[[nodiscard]] Command layoutCommand();
[[nodiscard]] Command cardCommand();
[[nodiscard]] Command manifestCommand();

/// The options of every command that runs a workload on a job, and the help text that goes with them.
[[nodiscard]] std::vector<Option> workloadOptions(JobFlags& job, WorkloadFlags& workload);
[[nodiscard]] std::string workloadFooter();
void addReportOptions(JobFlags& job, std::vector<std::string>& baselines, std::vector<Option>& options);

}  // namespace crossdock::tools::cli
