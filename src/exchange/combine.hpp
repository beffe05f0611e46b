#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "exchange/operation.hpp"
#include "exchange/returns.hpp"
#include "exchange/staging.hpp"
#include "exchange/weight_relay.hpp"

namespace crossdock::exchange {

/// Sums rows back along a route. Every holder reads the rows of its tokens where their owners keep them, and an owner
/// stays in the call until its readers are done.
class Combine final : public Operation {
 public:
  Combine(Tensor rows, Route route, CombineOptions options);

  void abandon() override;

 private:
  void prepare() override;
  Post::When writeBody(int peer, base::Encoder& out) override;
  void readBody(int peer, base::Decoder& in) override;
  bool advance() override;
  void listBlockers(std::vector<int>& ranks) const override;

  [[nodiscard]] const plan::RouteTables& route() const { return *route_.tables(); }
  [[nodiscard]] const float* weightsOfLeg(std::size_t leg) const;
  [[nodiscard]] bool isReturning(const Returner& returner) const;

  void expose();
  void exposeValues();
  bool stage();
  bool returnRows();
  bool sumOwnTokens();
  void restartSum();
  bool sumSlice();

  Tensor rows_;
  Route route_;
  CombineOptions options_;
  Recipe recipe_;
  Combined result_;

  Exposure exposure_;
  std::shared_ptr<node::Lease> values_;
  std::optional<Staging> staging_;
  bool staged_ = true;
  std::optional<WeightRelay> relay_;
  bool weightsSent_ = false;
  std::vector<Returner> returners_;  // Per leg, from the second.
  std::optional<Collector> collector_;

  const plan::Slot* slots_ = nullptr;  // Null until the sum starts.
  plan::Table<plan::Slot> unmaskedSlots_;
  plan::Table<const std::byte*> parts_;
  std::int64_t summed_ = 0;
  bool sumIsFinal_ = false;

  Roll ready_{MessageType::kReady};
  Roll done_{MessageType::kDone};
};

}  // namespace crossdock::exchange
