#pragma once

// What a script would start, found without running anything.

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "common/document/node.hpp"

namespace crossdock::tools {

/// A program that may be started. Its words and variables may carry the marks of doubt.hpp.
struct Invocation {
  std::vector<Node> words{};
  Node variables = Node::map();  ///< Those that the script exports; null for one that it unsets.
  bool isUnreadScript = false;
};

struct Script {
  std::vector<Invocation> invocations{};  ///< Only those with a flag or an assignment among their words.
  std::vector<std::string> notes{};
  bool hasUnreadCode = false;      ///< It sources or evaluates something that is not known.
  std::optional<Place> failure{};  ///< Where it, or a script that it starts, surely ends with an error.
};

/// Follows the text as Bash would if it were given no arguments, and both ways where only a run could tell. If `start`
/// names a file, `isFile` lets the scripts that it sources or starts be read too. Throws kInvalidArgument.
[[nodiscard]] Script readScript(std::string_view text, const Place& start, bool isFile);

}  // namespace crossdock::tools
