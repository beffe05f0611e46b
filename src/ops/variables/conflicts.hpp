#pragma once

#include <vector>

#include "ops/variables/variables.hpp"

namespace crossdock::ops {

/// Adds what is wrong with values, alone or together. Names are judged elsewhere.
void findConflicts(const VariableValues& values, std::vector<VariableProblem>& problems);

}  // namespace crossdock::ops
