#pragma once

#include <cstdint>
#include <span>

#include "crossdock/reduction.hpp"
#include "plan/leg.hpp"
#include "plan/topology.hpp"

namespace crossdock::plan {

/// A token's slots on one rank.
struct RankGroup {
  std::int32_t nodeKey;  ///< Equal for the groups of a node's sum; 0 if there are no such sums.
  std::int32_t rankKey;
  std::int32_t slot;  ///< The first of them.
};

/// Lists a token's groups in the order in which `reduction` adds them, each node's together. `storage` holds 2K.
[[nodiscard]] inline std::span<RankGroup> orderGroups(std::span<const Slot> slots, const Reduction& reduction,
                                                      const Topology& topology, RankGroup* storage) {
  const auto topk = static_cast<std::int32_t>(slots.size());
  std::size_t count = 0;
  for (std::int32_t slot = 0; slot < topk; ++slot) {
    storage[count] = {0, slots[slot].rank, slot};
    count += slots[slot].leads;
  }
  const std::span groups(storage, count);

  for (RankGroup& group : groups) {
    const std::int32_t rank = group.rankKey;
    if (reduction.perNode) group.nodeKey = topology.nodeOf(rank);
    if (reduction.order == GroupOrder::kAscending) continue;
    for (std::int32_t slot = 0; slot < topk; ++slot) {
      const std::int32_t other = slots[slot].rank;
      if (other == rank) group.rankKey = slot;
      if (reduction.perNode && other >= 0 && topology.nodeOf(other) == topology.nodeOf(rank)) group.nodeKey = slot;
    }
  }
  // A token has few groups, in random order, so counting each one's place beats a sort's mispredicted branches.
  const auto keyOf = [](const RankGroup& group) { return std::int64_t{group.nodeKey} << 32 | group.rankKey; };
  RankGroup* const sorted = storage + topk;
  for (const RankGroup& group : groups) {
    std::size_t place = 0;
    for (const RankGroup& other : groups) place += keyOf(other) < keyOf(group) ? 1 : 0;
    sorted[place] = group;
  }
  return {sorted, count};
}

}  // namespace crossdock::plan
