#pragma once

// What a layout moves between its ranks, if routing is even.

#include <cstdint>
#include <optional>

#include "recipes/layout/rules.hpp"

namespace crossdock::tools {

/// Expected amounts, by where they go.
struct Destinations {
  double ownRank = 0;
  double insideNode = 0;
  double betweenNodes = 0;      ///< With a row for each selection, as a plain all-to-all sends.
  double betweenNodesOnce = 0;  ///< With a row for each other node that a token needs, as Crossdock sends.
};

struct Traffic {
  std::int64_t expertsPerRank = 0;
  std::int64_t gpusPerNode = 0;
  /// In one dispatch of one layer.
  Destinations rowsPerToken{};
  /// The whole job's BF16 rows in dispatch and combine, forward and backward. Needs GBS, the sequence length and the
  /// number of layers.
  std::optional<Destinations> bytesPerStep{};
};

inline constexpr std::int64_t kUsualGpusPerNode = 8;

/// For a layout that keeps the rules. Nothing if the experts, top-k or hidden size are unknown. Ranks are in Megatron's
/// default order, which makes a dispatch group of ETP x EP consecutive ranks.
[[nodiscard]] std::optional<Traffic> estimateTraffic(const Sizes& sizes);

}  // namespace crossdock::tools
