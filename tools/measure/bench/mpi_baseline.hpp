#pragma once

#include <cstdint>
#include <optional>

#include "common/ranks/plan.hpp"
#include "measure/page/page.hpp"
#include "measure/workload/workload.hpp"

namespace crossdock::tools {

/// Times the same round trip on MPI_Alltoallv, with the baseline program that is built beside this one, under Open
/// MPI. Where that cannot be done, or would not be a fair comparison, the result says why. Call it before any rank
/// starts, so that it has the machine to itself.
[[nodiscard]] Contender measureMpi(const Workload& workload, const JobPlan& plan,
                                   std::optional<std::int64_t> iterations);

}  // namespace crossdock::tools
