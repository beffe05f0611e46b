#pragma once

#include <memory>
#include <vector>

#include "exchange/roll.hpp"
#include "plan/route_tables.hpp"

namespace crossdock::exchange {

/// Brings weights that were first given to a combine to the ranks that sum on their sources' behalf: to gateways in a
/// message, and from each holder into the heap of an owner that presums. This is the hop that dispatched weights save.
class WeightRelay {
 public:
  /// `own` is [T, K]. Throws kOutOfMemory.
  WeightRelay(Context& context, std::uint64_t call, const plan::RouteTables& route, const float* own, bool presums);

  /// For this rank's Exposure.
  [[nodiscard]] std::uint64_t offset() const { return lease_ ? lease_->offset() : 0; }
  /// Notes a member that presums, from its Exposure.
  void addPresummer(int member, std::uint64_t offset);

  /// Right after the headers are sent.
  void sendToGateways() const;
  /// Only once all headers agree, since it writes to other ranks' memory. True if it got anywhere.
  bool advance();
  void listAwaited(std::vector<int>& ranks) const;
  void abandon();

  /// Whether ofLeg() and ofRecords() are ready, and this rank has passed on all that it must.
  [[nodiscard]] bool complete() const { return relayed_ && fromNode_.complete(); }
  [[nodiscard]] const float* ofLeg(std::size_t leg) const { return leg == 0 ? own_ : legs_[leg].data(); }
  [[nodiscard]] const float* ofRecords() const { return reinterpret_cast<const float*>(lease_->data()); }

 private:
  void receive(int source, base::Decoder& in);
  void writeToPresummers();

  Context& context_;
  const std::uint64_t call_;
  const plan::RouteTables& route_;
  const plan::Paths& paths_;
  const float* own_;
  std::vector<plan::Table<float>> legs_;
  std::shared_ptr<node::Lease> lease_;
  std::vector<std::byte*> presummers_;  // Per member; null for the others.
  Roll fromSources_{MessageType::kWeights};
  Roll fromNode_{MessageType::kWeights};
  bool relayed_ = false;
};

}  // namespace crossdock::exchange
