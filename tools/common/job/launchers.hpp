#pragma once

// Works out a process's place in a job from variables alone. Only readLineage() touches the system.

#include <cstdint>
#include <map>
#include <optional>
#include <string>

#include <vector>

#include "common/job/job.hpp"

namespace crossdock::tools::job {

/// One process's variables. A blank value counts as unset.
class Environment {
 public:
  Environment() = default;
  /// Takes NAME=VALUE entries.
  explicit Environment(const std::vector<std::string>& entries);

  /// Without surrounding blanks; empty if unset.
  [[nodiscard]] std::string text(const std::string& name) const { return has(name) ? values_.at(name) : ""; }
  [[nodiscard]] bool has(const std::string& name) const { return values_.contains(name); }
  /// NAME=VALUE, for messages.
  [[nodiscard]] std::string quote(const std::string& name) const { return name + '=' + text(name); }
  void unset(const std::string& name) { values_.erase(name); }

 private:
  std::map<std::string, std::string> values_;
};

/// Where a process's variables came from.
struct Lineage {
  Environment own;
  /// What the parent, the grandparent and so on were started with, as far as they can be read.
  std::vector<Environment> ancestors{};
  /// The process at the other end of PMI_FD, or 0. MPICH gives a job no other name.
  int pmiServer = 0;
};

[[nodiscard]] Lineage readLineage();
/// As tools::detectLaunch.
[[nodiscard]] std::optional<Launch> detectLaunch(const Lineage& lineage);
/// Throws kInvalidArgument if NUM_NODES and NNODES disagree, which is wrong under any launcher or none.
void requireOneNodeCount(const Environment& environment);
/// The first host of a list such as "n[01-03,07],m5". Throws kInvalidArgument if the variable holds no such list.
[[nodiscard]] std::string firstSlurmHost(const Environment& environment, const std::string& variable);

enum class Family : std::uint8_t { kTorch, kOpenMpi, kPmi, kSlurm };

/// The names of a launcher's variables. Those that it lacks are empty.
struct Launcher {
  Family family;
  std::string name;
  std::string jobId;  ///< Not a name, but made of values that are equal on all ranks.
  std::string rank, ranks;
  std::string localRanks{}, nodes{};
  std::string localRank{};  ///< Named only where it is required.
  std::size_t age = 0;      ///< How many ancestors already carried these values.
};

/// Whether srun started this process or an ancestor. A batch script and salloc's shell carry SLURM_PROCID and
/// SLURM_NTASKS too, yet each is a single process.
[[nodiscard]] bool inSlurmStep(const Environment& environment);
/// Fills in the rest of a `launch` whose rank and ranks are known.
void locateJob(const Environment& environment, const Launcher& launcher, Launch& launch);

}  // namespace crossdock::tools::job
