#include "common/job/launchers.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <string_view>
#include <vector>

#include "common/job/slurm.hpp"
#include "crossdock/error.hpp"
#include "crossdock/placement.hpp"

namespace crossdock::tools::job {
namespace {

/// One family's variables, some of which are set.
struct Claim {
  Family family;
  std::string_view launcher;
  std::string_view rank;
  std::string_view ranks;
  std::string_view localRank{};  ///< Named only where it is required.
  std::size_t age = 0;           ///< How many ancestors already carried these values.

  [[nodiscard]] std::vector<std::string_view> variables() const {
    if (localRank.empty()) return {rank, ranks};
    return {rank, ranks, localRank};
  }
};

[[noreturn]] void reject(const std::string& message) { throw Error(ErrorCode::kInvalidArgument, message); }

/// The claim's variables that are set, with their values, or those that are not.
std::string list(const Environment& environment, const Claim& claim, bool set) {
  std::string text;
  for (const std::string_view name : claim.variables()) {
    if (environment.has(name) != set) continue;
    text += fmt::format("{}{}", text.empty() ? "" : ", ", set ? environment.quote(name) : std::string(name));
  }
  return text;
}

bool complete(const Environment& environment, const Claim& claim) { return list(environment, claim, false).empty(); }

/// Innermost first. The launcher nearest to this process set the values that the fewest ancestors share.
std::vector<Claim> claimsIn(const Lineage& lineage) {
  const Environment& own = lineage.own;
  std::vector<Claim> claims{
      {Family::kTorch, own.has("TORCHELASTIC_RUN_ID") ? "torchrun" : "environment", "RANK", "WORLD_SIZE", "LOCAL_RANK"},
      {Family::kOpenMpi, "Open MPI", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"},
      {Family::kPmi, "PMI", "PMI_RANK", "PMI_SIZE"},
  };
  if (inSlurmStep(own)) {
    claims.push_back({Family::kSlurm, "Slurm", "SLURM_PROCID",
                      own.has("SLURM_STEP_NUM_TASKS") ? "SLURM_STEP_NUM_TASKS" : "SLURM_NTASKS"});
  }
  std::erase_if(claims, [&](const Claim& claim) { return list(own, claim, true).empty(); });
  // PMIx gives a rank but no size, so it counts only as the sign of a launcher that is not understood.
  if (claims.empty() && own.has("PMIX_RANK")) claims.push_back({Family::kPmi, "PMI", "PMIX_RANK", "PMI_SIZE"});

  for (Claim& claim : claims) {
    const std::string values = list(own, claim, true);
    while (claim.age < lineage.ancestors.size() && list(lineage.ancestors[claim.age], claim, true) == values) {
      ++claim.age;
    }
  }
  std::stable_sort(claims.begin(), claims.end(), [](const Claim& a, const Claim& b) { return a.age < b.age; });
  return claims;
}

/// Whether `claim` says nothing that `other` does not, as when a script copies a launcher's variables.
bool repeats(const Environment& environment, const Claim& claim, const Claim& other) {
  const auto same = [&](std::string_view name, std::string_view otherName) {
    return !environment.has(name) || environment.text(name) == environment.text(otherName);
  };
  return complete(environment, other) && same(claim.rank, other.rank) && same(claim.ranks, other.ranks);
}

[[noreturn]] void rejectPartial(const Environment& environment, const Claim& claim) {
  const std::string set = list(environment, claim, true);
  if (claim.family == Family::kTorch && environment.has("RANK") && environment.has("WORLD_SIZE")) {
    reject(
        fmt::format("{} are set without LOCAL_RANK, so WORLD_SIZE may count nodes rather than ranks. If it counts "
                    "nodes, start the command with `torchrun --nnodes \"$WORLD_SIZE\" --node-rank \"$RANK\" "
                    "--nproc-per-node N --master-addr \"$MASTER_ADDR\" --no-python`; if it counts ranks, set "
                    "LOCAL_RANK; outside a job, unset both",
                    set));
  }
  reject(fmt::format("the launcher's variables are incomplete: found {} but not {}; set all of them or none", set,
                     list(environment, claim, false)));
}

const Claim& choose(const Environment& environment, const std::vector<Claim>& claims) {
  const Claim& innermost = claims.front();
  if (!complete(environment, innermost)) {
    for (const Claim& other : claims) {
      if (repeats(environment, innermost, other)) return other;
    }
    rejectPartial(environment, innermost);
  }
  // srun --mpi=pmi2 sets both families, and Slurm's says more.
  if (innermost.family == Family::kPmi) {
    for (const Claim& other : claims) {
      if (other.family == Family::kSlurm && other.age == innermost.age && repeats(environment, innermost, other)) {
        return other;
      }
    }
  }
  // Where ancestry does not tell which launcher is inside, left-over values must not split a large job into small
  // ones that pass alone.
  const auto ranks = environment.number(innermost.ranks, 1, Placement::kMaxRanks);
  const bool suspect = ranks == 1 || innermost.launcher == "environment";
  for (const Claim& other : claims) {
    if (suspect && other.age == innermost.age && parseInt(environment.text(other.ranks)) > ranks) {
      reject(fmt::format("{} started more ranks ({}) than these variables count: {}; unset them if they are left over",
                         other.launcher, environment.quote(other.ranks), list(environment, innermost, true)));
    }
  }
  return innermost;
}

}  // namespace

std::optional<Launch> detectLaunch(const Lineage& lineage) {
  const Environment& environment = lineage.own;
  const std::vector<Claim> claims = claimsIn(lineage);
  if (claims.empty()) return std::nullopt;
  const Claim& claim = choose(environment, claims);

  Launch launch{.launcher = std::string(claim.launcher),
                .rank = environment.number(claim.rank, 0, Placement::kMaxRanks).value_or(0),
                .ranks = environment.number(claim.ranks, 1, Placement::kMaxRanks).value_or(1),
                .origin = fmt::format("{} and {}", claim.rank, claim.ranks)};
  if (launch.rank >= launch.ranks) {
    reject(fmt::format("{} is not below {}; ranks count from 0, and the size counts the processes on all nodes",
                       environment.quote(claim.rank), environment.quote(claim.ranks)));
  }
  if (claim.family == Family::kTorch) {
    // A second sign of a WORLD_SIZE that counts nodes. Ray's LOCAL_RANK may be a GPU's index, which proves nothing.
    if (environment.number("LOCAL_WORLD_SIZE", 1, Placement::kMaxRanks) > launch.ranks) {
      reject(fmt::format("{} exceeds {}; set WORLD_SIZE to the number of processes on all nodes",
                         environment.quote("LOCAL_WORLD_SIZE"), environment.quote("WORLD_SIZE")));
    }
    static_cast<void>(environment.number("LOCAL_RANK", 0, Placement::kMaxRanks));
  }
  findExpectedNodes(environment, claim.family, launch);
  deriveRendezvous(lineage, claim.family, launch);
  return launch;
}

bool onOneMachine(const Environment& environment, Family family, int ranks) {
  switch (family) {
    case Family::kTorch:
      return parseInt(environment.text("LOCAL_WORLD_SIZE")) == ranks;
    case Family::kOpenMpi:
      return parseInt(environment.text("OMPI_COMM_WORLD_LOCAL_SIZE")) == ranks;
    case Family::kPmi:
      return parseInt(environment.text("MPI_LOCALNRANKS")) == ranks;
    case Family::kSlurm:
      return environment.text("SLURM_STEP_NUM_NODES") == "1";
  }
  return false;
}

}  // namespace crossdock::tools::job
