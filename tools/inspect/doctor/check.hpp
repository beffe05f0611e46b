#pragma once

// A check is a function from the evidence to a result. To add one, write it, list it at the foot of its file, and
// describe it in docs/doctor.md.

#include <fmt/core.h>

#include <algorithm>
#include <array>

#include "common/text.hpp"
#include "inspect/doctor/evidence.hpp"

namespace crossdock::tools::doctor {

struct Finding {
  Severity severity;
  std::string message;
  std::string remedy;
  bool unverified = false;   ///< Something that was asked for could not be checked.
  std::vector<int> ranks{};  ///< Those that it is about, in a job of several.
};

struct Result {
  std::string name;
  bool skipped = false;
  std::vector<std::string> facts{};
  std::vector<Finding> findings{};

  void state(std::string fact) { facts.push_back(std::move(fact)); }
  void find(Severity severity, std::string message, std::string remedy) {
    findings.push_back({severity, std::move(message), std::move(remedy)});
  }
  /// There is nothing to check, or no way to, and nothing depends on it.
  void skip(std::string reason) {
    skipped = true;
    state(std::move(reason));
  }
  /// The check matters, but could not be made. The verdict is then inconclusive at best.
  void leaveOpen(std::string message, std::string remedy) {
    findings.push_back({Severity::kWarning, std::move(message), std::move(remedy), true});
  }
};

/// Whether a check means anything for an image, apart from the node and the job that it will serve.
enum class Scope : std::uint8_t { kImage, kNode };

struct Check {
  std::string_view name;
  void (*run)(const Evidence&, Result&);
  Scope scope = Scope::kImage;
};

[[nodiscard]] std::vector<Check> libraryChecks();
[[nodiscard]] std::vector<Check> stackChecks();
[[nodiscard]] std::vector<Check> networkChecks();
[[nodiscard]] std::vector<Check> hostChecks();
[[nodiscard]] std::vector<Check> variableChecks();
[[nodiscard]] std::vector<Check> jobChecks();
[[nodiscard]] std::vector<Check> pythonChecks();

}  // namespace crossdock::tools::doctor
