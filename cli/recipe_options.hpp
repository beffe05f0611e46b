#pragma once

#include <vector>

#include "command.hpp"
#include "ops/layout/recipe.hpp"

namespace crossdock::cli {

/// `first`, and then the options with which every command that reads a recipe can change it.
[[nodiscard]] std::vector<Option> withRecipeOptions(std::vector<Option> first, ops::RecipeFlags& recipe);

}  // namespace crossdock::cli
