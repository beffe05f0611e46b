#include "measure/probe/probe.hpp"

#include <memory>

#include "command.hpp"

namespace crossdock::tools::cli {

Command probeCommand() {
  const auto flags = std::make_shared<ProbeFlags>();
  std::vector<Option> options = workloadOptions(flags->job, flags->workload);
  options.push_back({"Fabric", "--require-provider", "NAME",
                     "Do not pass unless rows crossed nodes over efa, efa-direct, verbs, tcp or nccl",
                     &flags->requireProvider});
  addReportOptions(flags->job, flags->baselines, options);
  return {"probe", "Check a real dispatch and combine, token by token", workloadFooter(), options,
          [flags](bool /*json*/, const Publish& publish) { return runProbe(*flags, publish); }};
}

}  // namespace crossdock::tools::cli
