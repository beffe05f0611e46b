#include "common/job/launchers.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <climits>

#include "common/text.hpp"
#include "crossdock/placement.hpp"

namespace crossdock::tools::job {
namespace {

/// Throws kInvalidArgument unless the variable is unset or a whole number from `least` to the most ranks.
std::optional<int> countIn(const Environment& environment, const std::string& name, int least) {
  if (!environment.has(name)) return std::nullopt;
  const std::int64_t value = parseInteger(environment.text(name)).value_or(-1);
  if (value >= least && value <= Placement::kMaxRanks) return static_cast<int>(value);
  rejectInput(fmt::format("{} is \"{}\"; set it to a whole number from {} to {}, or unset it", name,
                          environment.text(name), least, Placement::kMaxRanks));
}

/// The launcher's required variables that are set, with their values, or those that are not.
std::string list(const Environment& environment, const Launcher& launcher, bool set) {
  std::vector<std::string> parts;
  for (const std::string& name : {launcher.rank, launcher.ranks, launcher.localRank}) {
    if (!name.empty() && environment.has(name) == set) parts.push_back(set ? environment.quote(name) : name);
  }
  return joined(parts, ", ");
}

bool complete(const Environment& environment, const Launcher& launcher) {
  return list(environment, launcher, false).empty();
}

/// Those of which a variable is set, innermost first. The launcher nearest to this process set the values that the
/// fewest ancestors share.
std::vector<Launcher> launchersIn(const Lineage& lineage) {
  const Environment& own = lineage.own;
  const bool pmiIsLocal = own.has("MPI_LOCALNRANKS") && own.text("MPI_LOCALNRANKS") == own.text("PMI_SIZE");
  // In the order in which they usually nest. Torchrun's restart count is no part of a job's name, since each agent
  // keeps its own.
  std::vector<Launcher> launchers{
      {Family::kTorch, own.has("TORCHELASTIC_RUN_ID") ? "torchrun" : "environment",
       fmt::format("torch {} {}", own.text("MASTER_PORT"), own.text("TORCHELASTIC_RUN_ID")), "RANK", "WORLD_SIZE",
       "LOCAL_WORLD_SIZE", "GROUP_WORLD_SIZE", "LOCAL_RANK"},
      {Family::kOpenMpi, "Open MPI", "ompi " + own.text("PMIX_NAMESPACE"), "OMPI_COMM_WORLD_RANK",
       "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE"},
      {Family::kPmi, "PMI",
       pmiIsLocal ? fmt::format("pmi process {}", lineage.pmiServer) : "pmi " + own.text("SLURM_JOB_ID"), "PMI_RANK",
       "PMI_SIZE", "MPI_LOCALNRANKS"},
  };
  if (inSlurmStep(own)) {
    launchers.push_back({Family::kSlurm, "Slurm",
                         fmt::format("slurm {}.{}", own.text("SLURM_JOB_ID"), own.text("SLURM_STEP_ID")),
                         "SLURM_PROCID", own.has("SLURM_STEP_NUM_TASKS") ? "SLURM_STEP_NUM_TASKS" : "SLURM_NTASKS", "",
                         "SLURM_STEP_NUM_NODES"});
  }
  std::erase_if(launchers, [&](const Launcher& launcher) { return list(own, launcher, true).empty(); });
  // PMIx gives a rank but no size, so it counts only as the sign of a launcher that is not understood.
  if (launchers.empty() && own.has("PMIX_RANK"))
    launchers.push_back({Family::kPmi, "PMI", "", "PMIX_RANK", "PMI_SIZE"});

  for (Launcher& launcher : launchers) {
    const std::string values = list(own, launcher, true);
    while (launcher.age < lineage.ancestors.size() && list(lineage.ancestors[launcher.age], launcher, true) == values) {
      ++launcher.age;
    }
  }
  std::ranges::stable_sort(launchers, {}, &Launcher::age);
  return launchers;
}

/// Whether `launcher` says nothing that `other` does not, as when a script copies a launcher's variables.
bool repeats(const Environment& environment, const Launcher& launcher, const Launcher& other) {
  const auto same = [&](const std::string& name, const std::string& otherName) {
    return !environment.has(name) || environment.text(name) == environment.text(otherName);
  };
  return complete(environment, other) && same(launcher.rank, other.rank) && same(launcher.ranks, other.ranks);
}

[[noreturn]] void rejectPartial(const Environment& environment, const Launcher& launcher) {
  const std::string set = list(environment, launcher, true);
  if (launcher.family == Family::kTorch && environment.has("RANK") && environment.has("WORLD_SIZE")) {
    rejectInput(
        fmt::format("{} are set without LOCAL_RANK, so WORLD_SIZE may count nodes rather than ranks. If it counts "
                    "nodes, start the command with `torchrun --nnodes \"$WORLD_SIZE\" --node-rank \"$RANK\" "
                    "--nproc-per-node N --master-addr \"$MASTER_ADDR\" --no-python`; if it counts ranks, set "
                    "LOCAL_RANK; outside a job, unset both",
                    set));
  }
  rejectInput(fmt::format("the launcher's variables are incomplete: found {} but not {}; set all of them or none", set,
                          list(environment, launcher, false)));
}

const Launcher& choose(const Environment& environment, const std::vector<Launcher>& launchers) {
  const Launcher& innermost = launchers.front();
  if (!complete(environment, innermost)) {
    for (const Launcher& other : launchers) {
      if (repeats(environment, innermost, other)) return other;
    }
    rejectPartial(environment, innermost);
  }
  // srun --mpi=pmi2 sets both families, and Slurm's says more.
  if (innermost.family == Family::kPmi) {
    for (const Launcher& other : launchers) {
      if (other.family == Family::kSlurm && other.age == innermost.age && repeats(environment, innermost, other)) {
        return other;
      }
    }
  }
  // Where ancestry does not tell which launcher is inside, left-over values must not split a large job into small
  // ones that pass alone.
  const auto ranks = countIn(environment, innermost.ranks, 1);
  const bool suspect = ranks == 1 || innermost.name == "environment";
  for (const Launcher& other : launchers) {
    if (suspect && other.age == innermost.age && parseInteger(environment.text(other.ranks)) > ranks) {
      rejectInput(
          fmt::format("{} started more ranks ({}) than these variables count: {}; unset them if they are left over",
                      other.name, environment.quote(other.ranks), list(environment, innermost, true)));
    }
  }
  return innermost;
}

}  // namespace

std::optional<Launch> detectLaunch(const Lineage& lineage) {
  const Environment& environment = lineage.own;
  const std::vector<Launcher> launchers = launchersIn(lineage);
  if (launchers.empty()) return std::nullopt;
  const Launcher& launcher = choose(environment, launchers);

  Launch launch{.launcher = launcher.name,
                .rank = countIn(environment, launcher.rank, 0).value_or(0),
                .ranks = countIn(environment, launcher.ranks, 1).value_or(1),
                .origin = fmt::format("{} and {}", launcher.rank, launcher.ranks)};
  if (launch.rank >= launch.ranks) {
    rejectInput(fmt::format("{} is not below {}; ranks count from 0, and the size counts the processes on all nodes",
                            environment.quote(launcher.rank), environment.quote(launcher.ranks)));
  }
  if (launcher.family == Family::kTorch) {
    // A second sign of a WORLD_SIZE that counts nodes. Ray's LOCAL_RANK may be a GPU's index, which proves nothing.
    if (countIn(environment, "LOCAL_WORLD_SIZE", 1) > launch.ranks) {
      rejectInput(fmt::format("{} exceeds {}; set WORLD_SIZE to the number of processes on all nodes",
                              environment.quote("LOCAL_WORLD_SIZE"), environment.quote("WORLD_SIZE")));
    }
    static_cast<void>(countIn(environment, "LOCAL_RANK", 0));
  }
  locateJob(environment, launcher, launch);
  return launch;
}

bool inSlurmStep(const Environment& environment) {
  if (!environment.has("SLURM_PROCID")) return false;
  for (const char* name : {"SLURM_STEP_ID", "SLURM_STEPID"}) {
    // The batch and interactive steps have ids just below 2^32, which some versions print as negative.
    const auto step = parseInteger(environment.text(name));
    if (environment.has(name)) return step >= 0 && step <= INT_MAX;
  }
  return environment.has("SLURM_STEP_NUM_TASKS") || environment.text("SLURM_PROCID") != "0";
}

}  // namespace crossdock::tools::job
