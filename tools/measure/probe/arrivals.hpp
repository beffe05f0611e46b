#pragma once

#include "crossdock/calls.hpp"
#include "measure/probe/round.hpp"
#include "measure/workload/tokens.hpp"

namespace crossdock::tools {

/// Redoes every rank's tokens of `batch`, and compares what should reach `rank`, and in which order, with `got`.
[[nodiscard]] Findings checkArrivals(const Dispatched& got, const Workload& workload, const TokenSource& source,
                                     const Placement& placement, int batch, int rank);

}  // namespace crossdock::tools
