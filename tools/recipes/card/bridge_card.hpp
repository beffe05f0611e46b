#pragma once

#include "recipes/card/card.hpp"

namespace crossdock::tools {

/// One run of a Megatron-Bridge card. Its layout is taken from its command, then from its features, and then from
/// the prose of its expected result. Throws kInvalidArgument.
[[nodiscard]] Card readBridgeCard(const Node& root, const CardChoice& choice);

}  // namespace crossdock::tools
