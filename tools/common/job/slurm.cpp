#include "common/job/slurm.hpp"

#include <fmt/core.h>

#include "crossdock/error.hpp"

namespace crossdock::tools::job {

bool inSlurmStep(const Environment& environment) {
  if (!environment.has("SLURM_PROCID")) return false;
  for (const char* name : {"SLURM_STEP_ID", "SLURM_STEPID"}) {
    // The batch and interactive steps have ids just below 2^32, which some versions print as negative.
    if (environment.has(name)) return parseInt(environment.text(name)).value_or(-1) >= 0;
  }
  return environment.has("SLURM_STEP_NUM_TASKS") || environment.text("SLURM_PROCID") != "0";
}

std::string firstSlurmHost(const Environment& environment, std::string_view variable) {
  const auto malformed = [&] {
    return Error(ErrorCode::kInvalidArgument,
                 fmt::format("{} is not a list of hosts; set CROSSDOCK_RENDEZVOUS to rank 0's host and a free port",
                             environment.quote(variable)));
  };
  std::string host;
  for (std::string_view rest = environment.text(variable); !rest.empty() && rest.front() != ',';) {
    if (rest.front() == ']') throw malformed();
    if (rest.front() != '[') {
      host += rest.front();
      rest.remove_prefix(1);
      continue;
    }
    // A name may hold several ranges, as in rack[1-2]n[01-08]. Leading zeros belong to it.
    const std::size_t close = rest.find(']');
    const std::size_t digitsEnd = rest.find_first_not_of("0123456789", 1);
    if (close == std::string_view::npos || digitsEnd == 1 || digitsEnd != rest.find_first_of(",-]")) throw malformed();
    host += rest.substr(1, digitsEnd - 1);
    rest.remove_prefix(close + 1);
  }
  if (host.empty()) throw malformed();
  return host;
}

}  // namespace crossdock::tools::job
