#include "common/job/job.hpp"

#include <fmt/core.h>

#include "common/job/launchers.hpp"
#include "common/job/rendezvous.hpp"
#include "common/text.hpp"
#include "crossdock/environment.hpp"

namespace crossdock::tools {
namespace {

job::Address addressOf(const Launch& launch) {
  if (const auto chosen = readText(Variable::kRendezvous)) return job::Address::parse(*chosen, "CROSSDOCK_RENDEZVOUS");
  if (launch.ranks == 1) return {};
  if (launch.rendezvous.empty()) {
    rejectInput(
        fmt::format("rank {} of {} (from {}) cannot tell where rank 0 runs; on all ranks, set "
                    "CROSSDOCK_RENDEZVOUS to its host and a free port, such as gpu-01:22500",
                    launch.rank, launch.ranks, launch.origin));
  }
  return job::Address::parse(launch.rendezvous, "the address derived from the launcher's variables");
}

std::string tokenOf(const Launch& launch) {
  if (const auto given = readText(Variable::kToken)) return *given;
  return (launch.secret.empty() && launch.ranks > 1 ? job::userKey() : launch.secret) + launch.jobId;
}

}  // namespace

std::optional<Launch> detectLaunch() { return job::detectLaunch(job::readLineage()); }

Group joinJob(const Launch& launch, double timeoutSeconds) {
  return job::meet({.address = addressOf(launch),
                    .token = tokenOf(launch),
                    .jobId = launch.jobId,
                    .rank = launch.rank,
                    .ranks = launch.ranks,
                    .timeoutSeconds = timeoutSeconds});
}

}  // namespace crossdock::tools
