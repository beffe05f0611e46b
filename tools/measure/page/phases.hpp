#pragma once

#include "measure/page/activity.hpp"
#include "measure/page/html.hpp"

namespace crossdock::tools {

/// A bar of phases for each rank, or in a large job for those that worked longest and shortest, and a table of all.
[[nodiscard]] Html drawPhases(const Activity& activity);

}  // namespace crossdock::tools
