#pragma once

// A training recipe of any framework, read as data.

#include <string>
#include <vector>

#include <cstddef>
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
  /// Its script runs code that is not read, which could change even what it states.
  bool hasUnreadCode = false;

  /// The value at `path`, or null if it is absent, null or Python's None.
  [[nodiscard]] const Node* valueAt(std::string_view path) const;
};

/// Never runs code. Throws kInvalidArgument.
[[nodiscard]] Recipe loadRecipe(const RecipeFlags& flags);

/// Which layers have experts. It only scales the traffic, so it may be in doubt.
inline constexpr std::string_view kLayerPatternPath = "flags.moe_layer_freq";

inline constexpr int kMaxRecipeFiles = 32;
inline constexpr std::size_t kMaxSectionKeys = 2048;

/// Merges `config`, read from `path`, over the files that its `defaults` names, as NeMo-RL does: maps merge key by
/// key unless they say `_override_: true`, and anything else is replaced. Throws kInvalidArgument, also for a cycle.
[[nodiscard]] Node withInherited(Node config, const std::string& path);

inline constexpr int kMaxInterpolationDepth = 64;
inline constexpr int kMaxInterpolations = 20'000;

/// Resolves OmegaConf's `${a.b}` and `${.sibling}`, and the resolvers mul, add, div, max and oc.env. A value that needs
/// any other resolver, which would mean running code, or a secret, stays as it is written.
/// Throws kInvalidArgument for a cycle, a reference to nothing and bad syntax.
[[nodiscard]] Node interpolated(const Node& config);

}  // namespace crossdock::tools
