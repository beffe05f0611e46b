#pragma once

#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "recipes/layout/fields.hpp"
#include "recipes/layout/recipe.hpp"
#include "recipes/shell/script.hpp"

namespace crossdock::tools {

struct LaunchLine {
  /// What the flags and the variables say, under Megatron-Bridge's keys.
  Node config = Node::map();
  /// The words of the form a.b=value, not yet applied, with their marks of doubt.
  std::vector<Node> overrides{};
  std::vector<std::string> notes{};
  Node configName{};  ///< Hydra's.
  Node backend{};     ///< slime's.
  bool hasUnseenWords = false;
};

/// Reads Megatron's flags and those of its launchers, and passes over the ones that say nothing about the layout.
/// Throws kInvalidArgument for one that matters and is misspelt, lacks its value, or is in doubt.
[[nodiscard]] LaunchLine readLaunchLine(const Invocation& invocation);

/// Splits words that hold several flags, as a quoted variable does, and mends what a paste leaves in them.
[[nodiscard]] std::vector<Node> separated(std::span<const Node> words);

enum class FlagOwner : std::uint8_t { kMegatron, kLauncher };
[[nodiscard]] bool hasFlagOf(FlagOwner owner, std::span<const Node> words);

/// Throws kInvalidArgument if the word is in doubt. `name` is what it gives.
void requireSettled(const Node& word, std::string_view name);
/// Likewise, but only adds a note if the layout can do without the value at `path`.
[[nodiscard]] bool isSettled(const Node& word, std::string_view name, Dialect dialect, const std::string& path,
                             std::vector<std::string>& notes);

/// "--tp-comm-overlap" for "tp_comm_overlap".
[[nodiscard]] std::string flagOf(std::string_view option);

/// Megatron's own test cases, and the MoE ModelZoo, keep flags in a section of this name in a YAML file.
inline constexpr std::string_view kFlagSection = "MODEL_ARGS";
[[nodiscard]] std::vector<Node> wordsOfFlagFile(const Node& file);

/// The recipe of the command that starts training, with `more` words after its own. Throws kInvalidArgument if there is
/// none, or if there are several that differ. Lines that lack their backslash are joined if the text `isPasted`.
[[nodiscard]] Recipe recipeOfScript(const std::string& name, Script script, std::span<const Node> more, bool isPasted);

[[noreturn]] void refusePython(const std::string& path);

}  // namespace crossdock::tools
