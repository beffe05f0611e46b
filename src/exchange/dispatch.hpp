#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "exchange/delivery.hpp"

namespace crossdock::exchange {

/// A delivery that plans its route on the way: counts travel in the headers, and addresses in the grants.
class Dispatch final : public Delivery {
 public:
  /// `options.placement` is set.
  Dispatch(Tensor x, Tensor expertIds, DispatchOptions options);

 private:
  void prepare() override;
  Post::When writeBody(int peer, base::Encoder& out) override;
  void readBody(int peer, base::Decoder& in) override;

  void provideOutput() override;
  [[nodiscard]] bool outputsAreCertain() const override { return !isMasked() && bound_.fitsIn(leastRoom_); }
  void writeShares(int member, std::vector<std::int32_t>& shares) const override;
  void readShares(int member, const Grant& grant) override;
  void placeOwnTokens() override;
  void placeForwarded(std::size_t leg, std::int32_t position, const TokenView& token) override;
  void completeRoute() override;

  void leaseAhead();

  Tensor expertIds_;
  DispatchOptions options_;
  std::shared_ptr<plan::RouteTables> tables_;
  std::optional<plan::Outbound> outbound_;
  std::vector<plan::Cursors> cursors_;  // Per leg.

  plan::Load heaviest_;
  plan::Load room_;
  // Every rank works these two out alike: no output gets more than the first, and all hold the second.
  plan::Load bound_;
  plan::Load leastRoom_{plan::kMaxRows, plan::kMaxRows};
};

}  // namespace crossdock::exchange
