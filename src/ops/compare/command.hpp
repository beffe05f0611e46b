#pragma once

#include "ops/compare/compare.hpp"
#include "ops/input/settings.hpp"
#include "ops/report.hpp"

namespace crossdock::ops {

struct CompareFlags {
  Flag a;
  Flag b;
  Flag stepKey{};
  KeyChoice keys{};
};

/// Throws kInvalidArgument for a log that cannot be read.
[[nodiscard]] Report runCompare(const CompareFlags& flags);

}  // namespace crossdock::ops
