#pragma once

#include <cstdint>

namespace crossdock {

/// How a rank's received rows are arranged.
enum class Layout : std::uint8_t {
  kExpert,  ///< A row per selection of a local expert, ordered by local expert, source rank, source token, slot.
  kRank,    ///< A row per token that selects any local expert, ordered by source rank, source token.
};

/// The order in which a token's per-rank or per-node sums are added.
enum class GroupOrder : std::uint8_t {
  kAscending,  ///< By rank number; nodes by their lowest rank.
  kLastSlot,   ///< By the token's last top-k slot that points into the group.
};

/// Which of a token's rows are summed together, and in which order.
///
/// Every sum starts from FP32 zero, adds its terms left to right in FP32, and is rounded once to the rows' type, to
/// nearest even. A weight's product is rounded to FP32 before it is added. A NaN result is the type's canonical NaN.
/// The final sum takes the biases first, then the token's rows in slot order or, if there are groups, their sums.
/// In the rank layout a row already is its rank's sum.
struct Reduction {
  bool perRank = false;  ///< First sum each rank's rows, in slot order.
  bool perNode = false;  ///< Then sum each node's ranks. Needs `perRank`.
  GroupOrder order = GroupOrder::kAscending;

  /// One sum. In the expert layout its bits depend on nothing but the token's own rows, weights and biases.
  [[nodiscard]] static constexpr Reduction exact() { return {}; }
  /// Per rank, then per node, so that one row per token crosses the network from each node.
  [[nodiscard]] static constexpr Reduction nested() { return {.perRank = true, .perNode = true}; }

  friend bool operator==(const Reduction&, const Reduction&) = default;
};

}  // namespace crossdock
