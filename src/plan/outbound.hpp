#pragma once

// Step one of planning: a source counts its selections.

#include <cstdint>
#include <vector>

#include "crossdock/tensor.hpp"
#include "plan/atlas.hpp"
#include "plan/inbound.hpp"
#include "plan/slot.hpp"
#include "plan/table.hpp"

namespace crossdock::plan {

/// Per gateway: the tokens that cross to it, ascending.
using Shipments = std::vector<std::vector<std::int32_t>>;

struct Outbound {
  /// `expertIds` is [T, K], int32 or int64, with T x K at most kMaxRows. Throws kInvalidArgument for a bad id.
  Outbound(const Tensor& expertIds, const Atlas& atlas, const Paths& paths);

  /// The most that this source adds to any one output.
  [[nodiscard]] Load heaviestLoad(const Placement& placement, const Shape& shape) const;

  Table<std::int32_t> ids;               ///< [T, K], checked and contiguous.
  std::vector<std::int32_t> selections;  ///< Per global expert.
  std::vector<std::int32_t> tokensTo;    ///< Per rank: the tokens that select any of its experts.
  Table<Slot> slots;                     ///< [T, K], with rows and records counted from 0 for each expert and rank.
  Shipments shipments;
};

/// Throws kInvalidArgument for an id that names no expert.
[[noreturn]] void rejectId(std::int64_t token, std::int64_t slot, std::int64_t id, int experts);

}  // namespace crossdock::plan
