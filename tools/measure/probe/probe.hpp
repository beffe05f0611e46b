#pragma once

#include <string>
#include <vector>

#include "common/ranks/fabric.hpp"
#include "common/ranks/plan.hpp"
#include "common/report.hpp"
#include "measure/page/page.hpp"
#include "measure/probe/round.hpp"
#include "measure/workload/devices.hpp"
#include "measure/workload/workload.hpp"

namespace crossdock::tools {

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
[[nodiscard]] std::string toJson(const Workload& workload, const ProbeResult& result, const Settings& settings);
[[nodiscard]] Page toPage(const Workload& workload, const ProbeResult& result);

[[nodiscard]] ExitCode runProbe(const ProbeFlags& flags, const Publish& publish, const ProbeSeams& seams = {});

}  // namespace crossdock::tools
