#pragma once

#include <memory>
#include <vector>

#include "command.hpp"
#include "recipes/layout/recipe.hpp"

namespace crossdock::tools::cli {

/// `first`, and then the options with which every command that reads a recipe can change it.
[[nodiscard]] std::vector<Option> withRecipeOptions(std::vector<Option> first, RecipeFlags& recipe);

template <typename Flags>
auto publishing(std::shared_ptr<Flags> flags, Report (*command)(const Flags&)) {
  return [flags = std::move(flags), command](bool /*json*/, const Publish& publish) {
    const Report report = command(*flags);
    publish(report);
    return report.exit;
  };
}

}  // namespace crossdock::tools::cli
