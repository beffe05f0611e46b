#pragma once

#include <optional>
#include <string>

#include <cstddef>
#include <vector>
#include "common/document/node.hpp"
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

inline constexpr std::size_t kMaxPipelineLayoutLength = 1 << 16;

/// The number of decoder layers in each stage of one of Megatron's pipeline layouts: text such as "Et*3|(tt|)*2,mL",
/// or a list of lists of "embedding", "decoder", "mtp" and "loss". Throws kInvalidArgument.
[[nodiscard]] std::vector<int> layersByStage(const Node& layout);

/// Reduces the nodes, or the GPUs of the only one, to those that NeMo-RL trains on. A reward model, teachers and
/// generation may have their own. Throws kInvalidArgument if they leave none.
void leaveOutOtherModels(ParallelLayout& layout, const Recipe& recipe);

}  // namespace crossdock::tools
