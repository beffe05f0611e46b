#pragma once

#include <vector>

#include "common/variables/variables.hpp"

namespace crossdock::tools {

/// Adds what is wrong with values, alone or together. Names are judged elsewhere.
void findConflicts(const VariableValues& values, std::vector<VariableProblem>& problems);

}  // namespace crossdock::tools
