#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "exchange/context.hpp"
#include "plan/route_tables.hpp"

namespace crossdock::exchange {

/// Puts a combine's input where the rest of the node can read it, if it lies outside the heap. Only rows that other
/// ranks read are touched, and a reduction per rank is done on the way, which leaves one row per token.
class Staging {
 public:
  /// Throws kOutOfMemory.
  Staging(Context& context, const plan::RouteTables& route, const Recipe& recipe, bool presums);

  [[nodiscard]] std::uint64_t offset() const { return lease_->offset(); }
  /// Stages another slice. `weights` are [records, K], or null. True once there is nothing left.
  bool advance(const float* weights);

 private:
  void stage(std::int64_t record, const float* weights, Summer& summer) const;

  Context& context_;
  const plan::RouteTables& route_;
  const Recipe& recipe_;
  const bool presums_;
  std::shared_ptr<node::Lease> lease_;
  std::optional<device::TunedBatch> batch_;
  std::vector<plan::RowRange> remaining_;  // Records, last range first.
};

}  // namespace crossdock::exchange
