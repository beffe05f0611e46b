#pragma once

// What a report compares a run with, and the run's own part of that report.

#include <span>
#include <string>
#include <vector>

#include "common/document/node.hpp"
#include "measure/bench/bench.hpp"
#include "measure/page/page.hpp"

namespace crossdock::tools {

/// For each of `workloads`: MPI, measured now or said to be absent, and those of the --baseline `files` that have its
/// shape. Only rank 0 gets any, and only with --report. Throws kInvalidArgument for a file that fits none.
[[nodiscard]] std::vector<std::vector<Contender>> findBaselines(const JobFlags& flags,
                                                                std::span<const std::string> files,
                                                                std::span<const Workload> workloads,
                                                                const JobPlan& plan,
                                                                std::optional<std::int64_t> iterations = {});

/// Reads the JSON of `crossdock bench` or of the baseline program. Throws kInvalidArgument.
[[nodiscard]] double roundTripSecondsIn(const Node& result);

/// `measurement` was made for a report.
[[nodiscard]] View viewOf(const Workload& workload, const Measurement& measurement,
                          std::span<const Contender> baselines);

}  // namespace crossdock::tools
