#pragma once

#include "recipes/layout/fields.hpp"
#include "recipes/layout/recipe.hpp"

namespace crossdock::tools {

/// Reduces the nodes, or the GPUs of the only one, to those that NeMo-RL trains on. A reward model, teachers and
/// generation may have their own. Throws kInvalidArgument if they leave none.
void leaveOutOtherModels(ParallelLayout& layout, const Recipe& recipe);

}  // namespace crossdock::tools
