#pragma once

// Whether two runs logged the same values.

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "common/report.hpp"
#include "inspect/compare/log.hpp"

namespace crossdock::tools {

/// Shell patterns for keys. `keep` outranks `ignore`, and both outrank isMeasurement().
struct KeyChoice {
  std::vector<std::string> ignore{};
  std::vector<std::string> keep{};
};

/// A value that differs, or that one log lacks.
struct Difference {
  Step step;
  std::string key;  ///< Empty if one log lacks the whole step.
  std::optional<LoggedValue> a;
  std::optional<LoggedValue> b;
};

struct Comparison {
  std::int64_t steps = 0;  ///< That both logs have.
  std::int64_t matching = 0;
  std::int64_t differing = 0;
  std::int64_t missingSteps = 0;
  std::int64_t missingValues = 0;  ///< In steps that both logs have.
  std::int64_t notFinite = 0;      ///< Of those that match.
  std::optional<Difference> firstDifference{};
  std::optional<Difference> firstMissing{};
  std::vector<std::string> ignoredKeys{};
  std::vector<std::string> roundedKeys{};  ///< Those of which only printed digits were compared.

  /// Inconclusive if there was nothing to compare.
  [[nodiscard]] ExitCode verdict() const;
};

/// A key that comes several times in a step is compared in the order of the files.
[[nodiscard]] Comparison compareLogs(const Log& a, const Log& b, const KeyTable& keys, const KeyChoice& choice = {});

struct CompareFlags {
  Flag a, b, stepKey;
  KeyChoice keys;
};

/// Throws kInvalidArgument for a log that cannot be read.
[[nodiscard]] Report runCompare(const CompareFlags& flags);

}  // namespace crossdock::tools
