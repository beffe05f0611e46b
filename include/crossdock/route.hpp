#pragma once

#include <cstdint>
#include <memory>
#include <span>

#include "crossdock/placement.hpp"
#include "crossdock/reduction.hpp"
#include "crossdock/tensor.hpp"

namespace crossdock {

namespace plan {
struct RouteTables;
}

/// A route's tables, named after the accessors that describe them. L is the number of local experts, and N is at least
/// receivedTokens(); the rows beyond that hold -1.
enum class RouteTable : std::uint8_t {
  kCounts,        ///< int64 [1, L]
  kExpertStarts,  ///< int64 [1, L]; [1, 0] in the rank layout.
  kCountsFrom,    ///< int32 [ranks, L]
  kSourceStarts,  ///< int32 [1, ranks + 1]
  kSourceTokens,  ///< int32 [N, 1]
  kLocalExperts,  ///< int32 [N, topk]
  kSlotRows,      ///< int32 [N, topk]
};

/// Where one dispatch put every row. Immutable and cheap to copy; any number may be alive, and each may be used any
/// number of times, in any order, on the exchange that made it. The spans live as long as the route.
class Route {
 public:
  /// No route. Calls refuse it, and the accessors throw kInvalidArgument.
  Route() = default;
  explicit Route(std::shared_ptr<const plan::RouteTables> tables) : tables_(std::move(tables)) {}

  [[nodiscard]] Layout layout() const;
  [[nodiscard]] const Placement& placement() const;
  /// The tokens that this rank sent.
  [[nodiscard]] std::int64_t tokens() const;
  [[nodiscard]] int topk() const;

  /// The rows of this rank's output, with alignment gaps and any fixed-capacity tail.
  [[nodiscard]] std::int64_t rows() const;
  /// Per local expert: how often all ranks selected it.
  [[nodiscard]] std::span<const std::int64_t> counts() const;
  /// Per local expert: its first row. Empty in the rank layout.
  [[nodiscard]] std::span<const std::int64_t> expertStarts() const;
  /// Per local expert: how often `source` selected it.
  [[nodiscard]] std::span<const std::int32_t> countsFrom(int source) const;

  /// The tokens that selected any local expert. They are numbered by source rank, then source token.
  [[nodiscard]] std::int64_t receivedTokens() const;
  /// [ranks + 1]: the received tokens of rank s are those from element s up to element s + 1.
  [[nodiscard]] std::span<const std::int32_t> sourceStarts() const;
  /// Per received token: its index on its source rank; -1 if a masked dispatch lost its source midway.
  [[nodiscard]] std::span<const std::int32_t> sourceTokens() const;
  /// [receivedTokens, topk]: the local expert that each slot selects, or -1.
  [[nodiscard]] std::span<const std::int32_t> localExperts() const;
  /// [receivedTokens, topk]: the output row of each slot, or -1.
  [[nodiscard]] std::span<const std::int32_t> slotRows() const;

  /// A table in the memory of the rows' device, which must not be written. It may outlive the route.
  /// On a GPU this is valid in stream order and never waits. The accessors from counts() on have only what the host
  /// knows: they throw after a dispatch of fixed size, and the last three always do.
  [[nodiscard]] Tensor table(RouteTable which) const;

  /// For the library's own use.
  [[nodiscard]] const std::shared_ptr<const plan::RouteTables>& tables() const { return tables_; }

 private:
  std::shared_ptr<const plan::RouteTables> tables_;
};

}  // namespace crossdock
