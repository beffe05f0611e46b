// Operators say how many nodes they want in one variable, and their scripts read another. Every count must agree.

#include <fmt/core.h>

#include <string_view>

#include "common/job/launchers.hpp"
#include "common/job/slurm.hpp"
#include "crossdock/error.hpp"

namespace crossdock::tools::job {
namespace {

struct NodeCount {
  std::string_view variable;
  int least;
  int most;
};

/// Takes N, or MIN:MAX as torchrun's --nnodes does.
std::optional<NodeCount> readCount(const Environment& environment, std::string_view variable) {
  const std::string_view text = environment.text(variable);
  if (text.empty()) return std::nullopt;
  const std::size_t colon = text.find(':');
  const int least = parseInt(text.substr(0, colon)).value_or(0);
  const int most = colon == std::string_view::npos ? least : parseInt(text.substr(colon + 1)).value_or(0);
  if (least < 1 || most < least) {
    throw Error(ErrorCode::kInvalidArgument,
                fmt::format("{} is \"{}\"; set it to the number of nodes, or unset it", variable, text));
  }
  return NodeCount{variable, least, most};
}

std::optional<NodeCount> countOfLauncher(const Environment& environment, Family family, int ranks) {
  // Nodes that were named by hand are not the launcher's machines.
  if (environment.has("CROSSDOCK_NODE")) return std::nullopt;
  switch (family) {
    case Family::kTorch:
      return readCount(environment, "GROUP_WORLD_SIZE");
    case Family::kSlurm:
      return readCount(environment, "SLURM_STEP_NUM_NODES");
    default:
      if (!onOneMachine(environment, family, ranks)) return std::nullopt;
      return NodeCount{family == Family::kPmi ? "MPI_LOCALNRANKS" : "OMPI_COMM_WORLD_LOCAL_SIZE", 1, 1};
  }
}

bool conflict(const std::optional<NodeCount>& a, const std::optional<NodeCount>& b) {
  return a && b && (a->most < b->least || b->most < a->least);
}

}  // namespace

void findExpectedNodes(const Environment& environment, Family family, Launch& launch) {
  const auto numNodes = readCount(environment, "NUM_NODES");
  const auto nnodes = readCount(environment, "NNODES");
  const auto started = countOfLauncher(environment, family, launch.ranks);
  const auto reject = [](const std::string& message) { throw Error(ErrorCode::kInvalidArgument, message); };

  if (conflict(numNodes, nnodes)) {
    reject(fmt::format("{} but {}; both give the number of nodes, so make them equal or unset one",
                       environment.quote("NUM_NODES"), environment.quote("NNODES")));
  }
  for (const auto& asked : {numNodes, nnodes}) {
    if (conflict(asked, started)) {
      reject(fmt::format("{}, but {} started the job on {} ({}); give the launcher the same count, or unset {}",
                         environment.quote(asked->variable), launch.launcher,
                         started->least == 1 ? "one node" : fmt::format("{} nodes", started->least),
                         environment.quote(started->variable), asked->variable));
    }
    if (asked && asked->least > launch.ranks) {
      reject(fmt::format("{}, but the job's size is only {} (from {}); start a rank on every node, or unset {}",
                         environment.quote(asked->variable), launch.ranks, launch.origin, asked->variable));
    }
  }
  if (family == Family::kTorch && !numNodes && !nnodes && inSlurmStep(environment) &&
      conflict(started, readCount(environment, "SLURM_STEP_NUM_NODES"))) {
    reject(
        fmt::format("srun and torchrun count different nodes ({}, {}); pass the step's count to torchrun's "
                    "--nnodes, or set NNODES={} if torchrun's is meant",
                    environment.quote("SLURM_STEP_NUM_NODES"), environment.quote(started->variable), started->least));
  }

  for (const auto& count : {numNodes, nnodes, started}) {
    if (count && count->least == count->most) {
      launch.expectedNodes = count->least;
      launch.expectedNodesOrigin = count->variable;
      return;
    }
  }
}

}  // namespace crossdock::tools::job
