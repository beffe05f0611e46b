#pragma once

// What `env` prints: the variables that were resolved, and the user's own for NCCL, libfabric and Crossdock.

#include <string>
#include <string_view>

#include "common/document/node.hpp"
#include "inspect/environment/resolve.hpp"

namespace crossdock::tools {

/// Lines of `export`, for any POSIX shell. A secret gets only a comment.
[[nodiscard]] std::string toShell(const Resolved& resolved);
/// A container's `env`. A secret refers to the key of its name in the Secret "crossdock".
[[nodiscard]] std::string toKubernetes(const Resolved& resolved);
/// A map from each name to its value, origin and whether it is a secret, whose value is null.
[[nodiscard]] Node toNode(const Resolved& resolved);

/// Kubernetes replaces $(NAME) in a variable or a command, and $$ by $. This is the text that it turns into `text`.
[[nodiscard]] std::string withoutExpansion(std::string_view text);

/// The names of the variables that these print, in order.
[[nodiscard]] std::vector<std::string> printedNames(const Resolved& resolved);

}  // namespace crossdock::tools
