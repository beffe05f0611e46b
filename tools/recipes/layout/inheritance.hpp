#pragma once

#include <cstddef>
#include <string>

#include "common/document/node.hpp"

namespace crossdock::tools {

inline constexpr int kMaxRecipeFiles = 32;
inline constexpr std::size_t kMaxSectionKeys = 2048;

/// Merges `config`, read from `path`, over the files that its `defaults` names, as NeMo-RL does: maps merge key by
/// key unless they say `_override_: true`, and anything else is replaced. Throws kInvalidArgument, also for a cycle.
[[nodiscard]] Node withInherited(Node config, const std::string& path);

}  // namespace crossdock::tools
