#pragma once

#include "common/report.hpp"
#include "recipes/card/card.hpp"
#include "recipes/layout/recipe.hpp"

namespace crossdock::tools {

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

}  // namespace crossdock::tools
