#pragma once

#include <optional>
#include <string>

#include "recipes/layout/fields.hpp"
#include "recipes/layout/recipe.hpp"

namespace crossdock::tools {

/// Only what the recipe writes down, with the world size and the dispatcher put together from their parts.
[[nodiscard]] ParallelLayout statedLayout(const Recipe& recipe);

/// The layout that the framework would use: what the recipe states, then what `flags` add, then the model's shape and
/// the framework's defaults. `hardware` names a GPU, and so the size of its NVLink domain. Adds to the recipe's notes.
/// Throws kInvalidArgument.
[[nodiscard]] ParallelLayout resolveLayout(Recipe& recipe, const RecipeFlags& flags,
                                           const Flag& hardware = std::nullopt);

/// Whether the word names a kind of GPU, such as H100.
[[nodiscard]] bool isHardwareName(std::string_view word);

}  // namespace crossdock::tools
