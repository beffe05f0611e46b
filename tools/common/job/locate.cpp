// What a launcher implies about a job's nodes, and about where its ranks can meet.

#include <fmt/core.h>

#include <climits>

#include "common/job/launchers.hpp"
#include "common/job/wire.hpp"
#include "common/text.hpp"
#include "crossdock/error.hpp"

namespace crossdock::tools::job {
namespace {

// Below PyTorch's 29400 and 29500, Kubernetes' node ports and Linux's ephemeral ports.
constexpr int kFirstPort = 20000;
constexpr int kPorts = 9000;
static_assert(kFirstPort % kPorts != 0, "or some MASTER_PORT would map to itself");

struct NodeCount {
  std::string variable;
  std::int64_t least, most;
};

/// Takes N, or MIN:MAX as torchrun's --nnodes does.
std::optional<NodeCount> readCount(const Environment& environment, const std::string& variable) {
  const std::string text = environment.text(variable);
  if (text.empty()) return std::nullopt;
  const std::int64_t least = parseInteger(text.substr(0, text.find(':'))).value_or(0);
  const std::int64_t most = parseInteger(text.substr(text.find(':') + 1)).value_or(0);
  if (least >= 1 && least <= most && most <= INT_MAX) return NodeCount{variable, least, most};
  rejectInput(fmt::format("{} is \"{}\"; set it to the number of nodes, or unset it", variable, text));
}

bool conflict(const std::optional<NodeCount>& a, const std::optional<NodeCount>& b) {
  return a && b && (a->most < b->least || b->most < a->least);
}

/// Operators say how many nodes they want in one variable, and their scripts read another. Every count must agree.
void findExpectedNodes(const Environment& environment, const Launcher& launcher, bool oneMachine, Launch& launch) {
  requireOneNodeCount(environment);
  const auto numNodes = readCount(environment, "NUM_NODES");
  const auto nnodes = readCount(environment, "NNODES");
  std::optional<NodeCount> started;
  // Nodes that were named by hand are not the launcher's machines.
  if (!environment.has("CROSSDOCK_NODE")) {
    started = launcher.nodes.empty() && oneMachine ? NodeCount{launcher.localRanks, 1, 1}
                                                   : readCount(environment, launcher.nodes);
  }
  for (const auto& asked : {numNodes, nnodes}) {
    if (conflict(asked, started)) {
      rejectInput(fmt::format("{}, but {} started the job on {} ({}); give the launcher the same count, or unset {}",
                              environment.quote(asked->variable), launch.launcher,
                              started->least == 1 ? "one node" : fmt::format("{} nodes", started->least),
                              environment.quote(started->variable), asked->variable));
    }
    if (asked && asked->least > launch.ranks) {
      rejectInput(fmt::format("{}, but the job's size is only {} (from {}); start a rank on every node, or unset {}",
                              environment.quote(asked->variable), launch.ranks, launch.origin, asked->variable));
    }
  }
  if (launcher.family == Family::kTorch && !numNodes && !nnodes && inSlurmStep(environment) &&
      conflict(started, readCount(environment, "SLURM_STEP_NUM_NODES"))) {
    rejectInput(
        fmt::format("srun and torchrun count different nodes ({}, {}); pass the step's count to torchrun's "
                    "--nnodes, or set NNODES={} if torchrun's is meant",
                    environment.quote("SLURM_STEP_NUM_NODES"), environment.quote(started->variable), started->least));
  }

  for (const auto& count : {numNodes, nnodes, started}) {
    if (count && count->least == count->most) {
      launch.expectedNodes = static_cast<int>(count->least);
      launch.expectedNodesOrigin = count->variable;
      return;
    }
  }
}

std::string hostOf(const Environment& environment, Family family) {
  // A step may leave out the allocation's first node, which is what scripts put in MASTER_ADDR.
  if (family == Family::kSlurm && environment.has("SLURM_STEP_NODELIST")) {
    return firstSlurmHost(environment, "SLURM_STEP_NODELIST");
  }
  if (environment.has("MASTER_ADDR")) return environment.text("MASTER_ADDR");
  return environment.has("SLURM_JOB_NODELIST") ? firstSlurmHost(environment, "SLURM_JOB_NODELIST") : "";
}

int portOf(const Environment& environment, const Launcher& launcher) {
  const auto masterPort = parseInteger(environment.text("MASTER_PORT"));
  if (launcher.family == Family::kTorch && masterPort > 0) return kFirstPort + static_cast<int>(*masterPort % kPorts);
  const int port = kFirstPort + static_cast<int>(digestOf(launcher.jobId)[0] % kPorts);
  return port == masterPort ? port + 1 : port;
}

}  // namespace

void requireOneNodeCount(const Environment& environment) {
  if (!conflict(readCount(environment, "NUM_NODES"), readCount(environment, "NNODES"))) return;
  rejectInput(fmt::format("{} but {}; both give the number of nodes, so make them equal or unset one",
                          environment.quote("NUM_NODES"), environment.quote("NNODES")));
}

std::string firstSlurmHost(const Environment& environment, const std::string& variable) {
  const auto malformed = [&] {
    return Error(ErrorCode::kInvalidArgument,
                 fmt::format("{} is not a list of hosts; set CROSSDOCK_RENDEZVOUS to rank 0's host and a free port",
                             environment.quote(variable)));
  };
  const std::string list = environment.text(variable);
  std::string host;
  for (std::string_view rest = list; !rest.empty() && rest.front() != ',';) {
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

void locateJob(const Environment& environment, const Launcher& launcher, Launch& launch) {
  const bool oneMachine = launcher.localRanks.empty()
                              ? environment.text(launcher.nodes) == "1"
                              : parseInteger(environment.text(launcher.localRanks)) == launch.ranks;
  findExpectedNodes(environment, launcher, oneMachine, launch);
  launch.jobId = launcher.jobId;
  if (launcher.family == Family::kOpenMpi) launch.secret = environment.text("OMPI_MCA_orte_precondition_transports");
  if (environment.has("CROSSDOCK_RENDEZVOUS")) return;
  const std::string host = oneMachine ? "127.0.0.1" : hostOf(environment, launcher.family);
  const bool bareIpv6 = host.find(':') != host.rfind(':') && !host.starts_with('[');
  if (!host.empty())
    launch.rendezvous = fmt::format("{}:{}", bareIpv6 ? '[' + host + ']' : host, portOf(environment, launcher));
}

}  // namespace crossdock::tools::job
