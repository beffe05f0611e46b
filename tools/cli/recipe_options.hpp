#pragma once

#include <vector>

#include "command.hpp"
#include "recipes/layout/recipe.hpp"

namespace crossdock::tools::cli {

/// `first`, and then the options with which every command that reads a recipe can change it.
[[nodiscard]] std::vector<Option> withRecipeOptions(std::vector<Option> first, RecipeFlags& recipe);

}  // namespace crossdock::tools::cli
