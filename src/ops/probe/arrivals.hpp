#pragma once

#include "crossdock/calls.hpp"
#include "ops/probe/round.hpp"
#include "ops/workload/tokens.hpp"

namespace crossdock::ops {

/// Redoes every rank's tokens of `batch`, and compares what should reach `rank`, and in which order, with `got`.
[[nodiscard]] Findings checkArrivals(const Dispatched& got, const Workload& workload, const TokenSource& source,
                                     const Placement& placement, int batch, int rank);

}  // namespace crossdock::ops
