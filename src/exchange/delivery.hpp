#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "exchange/operation.hpp"
#include "exchange/output.hpp"
#include "exchange/scatter.hpp"

namespace crossdock::exchange {

/// Moves tokens along a route: ships them to other nodes, exchanges grants, and writes its own and those it forwards
/// into the node's outputs. On its own this is a repeated dispatch; Dispatch adds the planning.
class Delivery : public Operation {
 public:
  Delivery(Tensor x, Route route, Cargo cargo);

  void abandon() override;

 protected:
  Delivery(CallKind kind, std::optional<bool> masked, Tensor x, Cargo cargo);

  void prepare() override;
  Post::When writeBody(int peer, base::Encoder& out) override;
  bool advance() override;
  void listBlockers(std::vector<int>& ranks) const override;

  /// Once all headers agree: makes sure that there is an output. Throws if there can be none.
  virtual void provideOutput() {}
  /// Whether every rank knows from the headers alone that no provideOutput() throws.
  [[nodiscard]] virtual bool outputsAreCertain() const { return true; }
  virtual void writeShares(int member, std::vector<std::int32_t>& shares) const;
  virtual void readShares(int member, const Grant& grant);
  /// Before tokens of a leg are written, in order: makes sure that their slots are known.
  virtual void placeOwnTokens() {}
  virtual void placeForwarded(std::size_t leg, std::int32_t position, const TokenView& token);
  /// Once every row has arrived.
  virtual void completeRoute() {}

  /// For prepare(), once the input is checked. `ids` are [T, K], or null if the route is already planned.
  void takeOn(Route route, std::optional<const std::int32_t*> ids);
  [[nodiscard]] const plan::RouteTables& route() const { return *route_.tables(); }

  Tensor x_;
  Cargo cargo_;
  CargoSizes sizes_;
  std::optional<Output> output_;

 private:
  [[nodiscard]] TokenView ownToken(std::int32_t token) const;
  [[nodiscard]] bool isShipping(std::size_t gateway) const;
  [[nodiscard]] bool isReceiving(std::size_t leg) const;
  [[nodiscard]] bool rowsAreDone() const;

  bool ship();
  void sendGrants();
  void readGrant(int owner, base::Decoder& in);
  void beginRows();
  bool forward();
  bool writeOwnSlice();
  void conclude();

  Route route_;
  const std::int32_t* ids_ = nullptr;
  std::optional<Scatter> scatter_;
  std::optional<device::TunedBatch> batch_;
  std::vector<std::size_t> shipped_;   // Per gateway.
  std::vector<std::int32_t> written_;  // Per leg.
  Roll nodeGrants_{MessageType::kGrant};
  Roll remoteGrants_{MessageType::kGrant};
  Roll done_{MessageType::kDone};
  Faults refusals_;
};

}  // namespace crossdock::exchange
