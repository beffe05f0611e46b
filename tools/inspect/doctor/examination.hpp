#pragma once

// The outcome of all checks on one rank, with secrets and control characters already removed.

#include <map>
#include <string>
#include <vector>

#include "common/job/job.hpp"
#include "common/report.hpp"
#include "inspect/doctor/check.hpp"

namespace crossdock::tools::doctor {

/// The check that compares ranks. It comes last, and only compareRanks() fills it in.
inline constexpr std::string_view kRanksCheck = "ranks";

/// Something that should be the same on all ranks.
struct Trait {
  std::string value;
  Severity severity;  ///< Of a difference.
};

struct Examination {
  std::string profile{};
  int ranks = 1;
  Node libraries = Node::list();  ///< As the JSON report has them.
  std::vector<Result> results{};
  std::map<std::string, Trait> traits{};

  [[nodiscard]] ExitCode exitCode(bool strict) const;
};

/// In the order in which they are shown.
[[nodiscard]] std::vector<Check> allChecks();
[[nodiscard]] Examination examine(const Evidence& evidence);

/// Collective. Afterwards every rank has all ranks' findings, each once, and what differs between them. The facts
/// stay its own.
void compareRanks(const Group& group, const Launch& launch, Examination& examination);

/// Whether standard output is a terminal, and NO_COLOR is not set.
[[nodiscard]] bool outputTakesColour();
[[nodiscard]] Report reportOf(const Examination& examination, ExitCode exit, bool colour);

}  // namespace crossdock::tools::doctor
