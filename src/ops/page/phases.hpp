#pragma once

#include "ops/page/activity.hpp"
#include "ops/page/html.hpp"

namespace crossdock::ops {

/// A bar of phases for each rank, or in a large job for those that worked longest and shortest, and a table of all.
[[nodiscard]] Html drawPhases(const Activity& activity);

}  // namespace crossdock::ops
