#pragma once

#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "common/document/node.hpp"

namespace crossdock::tools {

struct LaunchLine {
  /// What the flags and the assignments of variables say, under Megatron-Bridge's keys.
  Node config = Node::map();
  /// The words of the form a.b=value, not yet applied.
  std::vector<Node> overrides{};
  std::vector<std::string> notes{};
  bool hasKnownFlag = false;
};

/// Reads Megatron's flags and those of its launchers, and passes over the ones that say nothing about the layout.
/// Throws kInvalidArgument for a flag without its value, and for a misspelling of one that matters.
[[nodiscard]] LaunchLine readLaunchLine(std::span<const Node> words);

/// "--tp-comm-overlap" for "tp_comm_overlap".
[[nodiscard]] std::string flagOf(std::string_view option);

/// Megatron's own test cases, and the MoE ModelZoo, keep flags in a section of this name in a YAML file.
inline constexpr std::string_view kFlagSection = "MODEL_ARGS";
[[nodiscard]] std::vector<Node> wordsOfFlagFile(const Node& file);

}  // namespace crossdock::tools
