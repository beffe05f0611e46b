#pragma once

#include <cstddef>
#include <vector>

#include "common/document/node.hpp"

namespace crossdock::tools {

inline constexpr std::size_t kMaxPipelineLayoutLength = 1 << 16;

/// The number of decoder layers in each stage of one of Megatron's pipeline layouts: text such as "Et*3|(tt|)*2,mL",
/// or a list of lists of "embedding", "decoder", "mtp" and "loss". Throws kInvalidArgument.
[[nodiscard]] std::vector<int> layersByStage(const Node& layout);

}  // namespace crossdock::tools
