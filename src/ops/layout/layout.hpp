#pragma once

#include "ops/layout/recipe.hpp"
#include "ops/report.hpp"

namespace crossdock::ops {

struct LayoutFlags {
  RecipeFlags recipe{};
  Flag hardware{};
  bool deterministic = false;
};

/// `crossdock layout`. Throws kInvalidArgument.
[[nodiscard]] Report reportLayout(const LayoutFlags& flags);

}  // namespace crossdock::ops
