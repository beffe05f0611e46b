#pragma once

#include "common/input/settings.hpp"
#include "common/report.hpp"
#include "inspect/compare/compare.hpp"

namespace crossdock::tools {

struct CompareFlags {
  Flag a;
  Flag b;
  Flag stepKey{};
  KeyChoice keys{};
};

/// Throws kInvalidArgument for a log that cannot be read.
[[nodiscard]] Report runCompare(const CompareFlags& flags);

}  // namespace crossdock::tools
