#pragma once

#include "ops/card/card.hpp"
#include "ops/layout/recipe.hpp"
#include "ops/report.hpp"

namespace crossdock::ops {

struct CardRecordFlags {
  RecipeFlags recipe{};
  Flag report{}, output{}, hardware{};
};

struct CardCheckFlags {
  Flag card{};
  CardChoice choice{};
  RecipeFlags recipe{};
};

/// `crossdock card record`. Without an output file, the report's text is the card. Throws kInvalidArgument.
[[nodiscard]] Report recordCard(const CardRecordFlags& flags);
/// `crossdock card check`, which changes no file. Throws kInvalidArgument.
[[nodiscard]] Report checkCard(const CardCheckFlags& flags);

}  // namespace crossdock::ops
