#pragma once

#include <string>
#include <string_view>

#include "common/job/lineage.hpp"

namespace crossdock::tools::job {

/// Whether srun started this process or an ancestor. A batch script and salloc's shell carry SLURM_PROCID and
/// SLURM_NTASKS too, yet each is a single process.
[[nodiscard]] bool inSlurmStep(const Environment& environment);

/// The first host of a list such as "n[01-03,07],m5". Throws kInvalidArgument if the variable holds no such list.
[[nodiscard]] std::string firstSlurmHost(const Environment& environment, std::string_view variable);

}  // namespace crossdock::tools::job
