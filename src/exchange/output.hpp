#pragma once

#include <memory>
#include <vector>

#include "crossdock/calls.hpp"
#include "exchange/cargo.hpp"
#include "node/heap.hpp"
#include "plan/route_tables.hpp"

namespace crossdock::exchange {

/// The memory that a dispatch fills on its owner.
class Output {
 public:
  /// Throws kOutOfMemory.
  Output(node::Heap& heap, const CargoSizes& sizes, const plan::Extent& extent);

  [[nodiscard]] const std::shared_ptr<node::Lease>& lease() const { return lease_; }
  /// What it was laid out for, which may be more than arrives.
  [[nodiscard]] const plan::Load& size() const { return size_; }

  /// Gives back the rows beyond those of `route`, and zeroes its alignment gaps.
  void fitTo(const plan::RouteTables& route);
  /// A copy in memory that no writer knows of.
  [[nodiscard]] Output movedAway(node::Heap& heap, const plan::Extent& extent) const;
  void eraseSource(const plan::Inbound& inbound, int source);

  // Once all is written.
  void readRecords(plan::RouteTables& route, std::span<const std::uint8_t> lost) const;
  /// Fills in all but the route and the mask. `x` and `scales` give the types.
  void deliver(const plan::RouteTables& route, std::span<const std::uint8_t> lost, const Tensor& x,
               const std::optional<Tensor>& scales, Dispatched& result) const;

 private:
  template <typename T>
  [[nodiscard]] T* at(std::size_t offset) const {
    return reinterpret_cast<T*>(lease_->data() + offset);
  }
  void zero(plan::RowRange rows);
  [[nodiscard]] Tensor gatherWeights(const plan::RouteTables& route, std::span<const std::uint8_t> lost) const;

  CargoSizes sizes_;
  plan::Load size_;
  Planes planes_;
  std::shared_ptr<node::Lease> lease_;
};

}  // namespace crossdock::exchange
