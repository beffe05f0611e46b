#pragma once

#include "crossdock/group.hpp"
#include "ops/doctor/examination.hpp"
#include "ops/job/job.hpp"

namespace crossdock::ops::doctor {

/// Collective. Afterwards every rank has all ranks' findings, each once, and what differs between them. The facts
/// stay its own.
void compareRanks(const Group& group, const Launch& launch, Examination& examination);

}  // namespace crossdock::ops::doctor
