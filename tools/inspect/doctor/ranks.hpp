#pragma once

#include "common/job/job.hpp"
#include "crossdock/group.hpp"
#include "inspect/doctor/examination.hpp"

namespace crossdock::tools::doctor {

/// Collective. Afterwards every rank has all ranks' findings, each once, and what differs between them. The facts
/// stay its own.
void compareRanks(const Group& group, const Launch& launch, Examination& examination);

}  // namespace crossdock::tools::doctor
