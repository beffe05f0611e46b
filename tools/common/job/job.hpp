#pragma once

#include <optional>
#include <string>

#include "crossdock/group.hpp"

namespace crossdock::tools {

/// This process's place in a job that a launcher started.
struct Launch {
  /// "torchrun", "Open MPI", "PMI" or "Slurm"; "environment" if anything else, such as Ray, set torchrun's variables.
  std::string launcher;
  int rank = 0;
  int ranks = 1;
  std::string origin;                  ///< The variables that gave `rank` and `ranks`.
  std::optional<int> expectedNodes{};  ///< How many nodes were asked for, where any variable says so.
  std::string expectedNodesOrigin{};

  // What the launcher implies for the rendezvous. CROSSDOCK_RENDEZVOUS and CROSSDOCK_TOKEN override the last two.
  std::string jobId{};       ///< Equal on all ranks, and as different between jobs as the launcher allows.
  std::string rendezvous{};  ///< host:port, or empty if the launcher does not say where rank 0 runs.
  std::string secret{};      ///< Never printed. Empty if the launcher has none.
};

/// Reads the innermost launcher's variables. Returns nothing outside a launcher. Throws kInvalidArgument if they are
/// partial, ambiguous or in conflict.
[[nodiscard]] std::optional<Launch> detectLaunch();

/// Meets the job's other ranks at the rendezvous. The group's all-gather stays usable for as long as a copy lives, and
/// throws an Error that names the missing ranks after `timeoutSeconds`, or at once if they have exited.
[[nodiscard]] Group joinJob(const Launch& launch, double timeoutSeconds);

}  // namespace crossdock::tools
