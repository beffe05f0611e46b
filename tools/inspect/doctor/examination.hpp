#pragma once

// The outcome of all checks on one rank, with secrets and control characters already removed.

#include <map>
#include <string>
#include <vector>

#include "common/report.hpp"
#include "inspect/doctor/check.hpp"

namespace crossdock::tools::doctor {

/// The check that compares ranks. It comes last, and only ranks.hpp fills it in.
inline constexpr std::string_view kRanksCheck = "ranks";

/// Something that should be the same on all ranks.
struct Trait {
  std::string value;
  Severity severity;  ///< Of a difference.
};

struct LibrarySummary {
  std::string role;
  std::string name;
  bool loaded = false;
  std::string version{}, path{}, via{};
  std::vector<std::string> shadowed{};
};

struct Examination {
  std::string profile{};
  int ranks = 1;
  std::vector<LibrarySummary> libraries{};
  std::vector<Result> results{};
  std::map<std::string, Trait> traits{};

  [[nodiscard]] ExitCode exitCode(bool strict) const;
};

/// In the order in which they are shown.
[[nodiscard]] std::vector<Check> allChecks();
[[nodiscard]] Examination examine(const Evidence& evidence);

}  // namespace crossdock::tools::doctor
