// What each launcher implies about where its ranks can meet. Only values that are equal on all ranks may be used.

#include <fmt/core.h>

#include "common/job/launchers.hpp"
#include "common/job/slurm.hpp"
#include "common/job/wire.hpp"

namespace crossdock::tools::job {
namespace {

// Below PyTorch's 29400 and 29500, Kubernetes' node ports and Linux's ephemeral ports.
constexpr int kFirstPort = 20000;
constexpr int kPorts = 9000;
static_assert(kFirstPort % kPorts != 0, "or some MASTER_PORT would map to itself");

std::string jobIdOf(const Lineage& lineage, Family family, int ranks) {
  const Environment& own = lineage.own;
  switch (family) {
    case Family::kTorch:
      // Not the restart count, which each agent keeps for itself.
      return fmt::format("torch {} {}", own.text("MASTER_PORT"), own.text("TORCHELASTIC_RUN_ID"));
    case Family::kOpenMpi:
      return fmt::format("ompi {}", own.text("PMIX_NAMESPACE"));
    case Family::kPmi:
      if (onOneMachine(own, family, ranks)) return fmt::format("pmi process {}", lineage.pmiServer);
      return fmt::format("pmi {}", own.text("SLURM_JOB_ID"));
    case Family::kSlurm:
      return fmt::format("slurm {}.{}", own.text("SLURM_JOB_ID"), own.text("SLURM_STEP_ID"));
  }
  return {};
}

std::string secretOf(const Environment& environment, Family family) {
  if (family == Family::kOpenMpi) return std::string(environment.text("OMPI_MCA_orte_precondition_transports"));
  return {};
}

std::string hostOf(const Environment& environment, Family family, int ranks) {
  if (onOneMachine(environment, family, ranks)) return "127.0.0.1";
  // A step may leave out the allocation's first node, which is what scripts put in MASTER_ADDR.
  if (family == Family::kSlurm && environment.has("SLURM_STEP_NODELIST")) {
    return firstSlurmHost(environment, "SLURM_STEP_NODELIST");
  }
  if (environment.has("MASTER_ADDR")) return std::string(environment.text("MASTER_ADDR"));
  if (environment.has("SLURM_JOB_NODELIST")) return firstSlurmHost(environment, "SLURM_JOB_NODELIST");
  return {};
}

int portOf(const Environment& environment, Family family, const std::string& jobId) {
  const auto masterPort = parseInt(environment.text("MASTER_PORT"));
  if (family == Family::kTorch && masterPort > 0) return kFirstPort + *masterPort % kPorts;
  const int port = kFirstPort + static_cast<int>(digestOf(jobId)[0] % kPorts);
  return port == masterPort ? port + 1 : port;
}

}  // namespace

void deriveRendezvous(const Lineage& lineage, Family family, Launch& launch) {
  const Environment& own = lineage.own;
  launch.jobId = jobIdOf(lineage, family, launch.ranks);
  launch.secret = secretOf(own, family);
  if (own.has("CROSSDOCK_RENDEZVOUS")) return;
  const std::string host = hostOf(own, family, launch.ranks);
  if (host.empty()) return;
  const bool bareIpv6 = host.find(':') != host.rfind(':') && !host.starts_with('[');
  launch.rendezvous = fmt::format("{}:{}", bareIpv6 ? '[' + host + ']' : host, portOf(own, family, launch.jobId));
}

}  // namespace crossdock::tools::job
