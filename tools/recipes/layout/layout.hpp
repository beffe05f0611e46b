#pragma once

#include "common/report.hpp"
#include "recipes/layout/recipe.hpp"

namespace crossdock::tools {

struct LayoutFlags {
  RecipeFlags recipe{};
  Flag hardware{};
  bool deterministic = false;
};

/// `crossdock layout`. Throws kInvalidArgument.
[[nodiscard]] Report reportLayout(const LayoutFlags& flags);

}  // namespace crossdock::tools
