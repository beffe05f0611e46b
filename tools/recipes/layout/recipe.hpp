#pragma once

// A training recipe of any framework, read as data.

#include <string>
#include <vector>

#include "common/document/node.hpp"
#include "common/input/environment.hpp"
#include "common/input/settings.hpp"
#include "recipes/layout/fields.hpp"

namespace crossdock::tools {

struct RecipeFlags {
  Flag file{};
  std::vector<std::string> overrides{};
  std::vector<std::string> megatronFlags{};
  Flag world{}, gpusPerNode{}, model{};
};

struct Recipe {
  std::string name{};
  Dialect dialect = Dialect::kMegatronFlags;
  Node config{};            ///< After inheritance, overrides and interpolation.
  Environment variables{};  ///< Those that the recipe itself sets.
  std::vector<std::string> notes{};
  /// Something that is not read may set what it leaves out, as the Python recipe under a Megatron-Bridge file does.
  bool isPartial = false;

  /// The value at `path`, or null if it is absent, null or Python's None.
  [[nodiscard]] const Node* valueAt(std::string_view path) const;
};

/// Never runs code. Throws kInvalidArgument.
[[nodiscard]] Recipe loadRecipe(const RecipeFlags& flags);

}  // namespace crossdock::tools
