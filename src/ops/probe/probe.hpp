#pragma once

#include <string>
#include <vector>

#include "ops/launch/plan.hpp"
#include "ops/page/page.hpp"
#include "ops/probe/fabric.hpp"
#include "ops/probe/round.hpp"
#include "ops/report.hpp"
#include "ops/workload/devices.hpp"
#include "ops/workload/workload.hpp"

namespace crossdock::ops {

struct ProbeFlags {
  JobFlags job{};
  WorkloadFlags workload{};
  Flag requireProvider{};
  std::vector<std::string> baselines{};
};

struct ProbeResult {
  std::vector<int> nodeSizes{};
  int ranks = 0;
  GpuUse gpus{};
  int rounds = 0;
  Tally tally{};
  FabricEvidence fabric{};
  std::vector<Objection> objections{};
  // Of the rounds that have the user's shape.
  std::vector<std::int64_t> expertLoads{};
  Activity activity{};  ///< Only for a report.

  [[nodiscard]] ExitCode verdict() const;
  /// Sixteen hexadecimal digits.
  [[nodiscard]] std::string digest() const;
};

[[nodiscard]] std::string toText(const Workload& workload, const ProbeResult& result);
[[nodiscard]] Page toPage(const Workload& workload, const ProbeResult& result);

[[nodiscard]] ExitCode runProbe(const ProbeFlags& flags, const Publish& publish, const ProbeSeams& seams = {});

}  // namespace crossdock::ops
