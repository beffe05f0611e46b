#pragma once

// Works out a process's place in a job from variables alone. Pure: nothing here touches the system.

#include <cstdint>
#include <optional>

#include "common/job/job.hpp"
#include "common/job/lineage.hpp"

namespace crossdock::tools::job {

/// In the order in which launchers usually nest, innermost first.
enum class Family : std::uint8_t { kTorch, kOpenMpi, kPmi, kSlurm };

/// As tools::detectLaunch.
[[nodiscard]] std::optional<Launch> detectLaunch(const Lineage& lineage);

// Its later steps. Each is given a `launch` whose rank and ranks are known.
void findExpectedNodes(const Environment& environment, Family family, Launch& launch);
void deriveRendezvous(const Lineage& lineage, Family family, Launch& launch);

/// Whether the launcher says that it put all `ranks` on this machine.
[[nodiscard]] bool onOneMachine(const Environment& environment, Family family, int ranks);

}  // namespace crossdock::tools::job
