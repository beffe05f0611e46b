#pragma once

#include "common/document/node.hpp"

namespace crossdock::tools {

inline constexpr int kMaxInterpolationDepth = 64;
inline constexpr int kMaxInterpolations = 20'000;

/// Resolves OmegaConf's `${a.b}` and `${.sibling}`, and the resolvers mul, add, div, max and oc.env. A value that needs
/// any other resolver, which would mean running code, or a secret, stays as it is written.
/// Throws kInvalidArgument for a cycle, a reference to nothing and bad syntax.
[[nodiscard]] Node interpolated(const Node& config);

}  // namespace crossdock::tools
