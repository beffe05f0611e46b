#include "exchange/dispatch.hpp"

#include <algorithm>

#include "exchange/checks.hpp"
#include "exchange/signatures.hpp"

namespace crossdock::exchange {
namespace {

/// Beyond this, an extra round hides behind the rows, and is cheaper than the spare memory.
constexpr std::size_t kMaxLeaseAheadBytes = std::size_t{16} << 20;

/// Follows a bound from above: it jumps up with a margin, and sinks slowly.
std::int64_t track(std::int64_t expected, std::int64_t bound) {
  return std::min(plan::kMaxRows, std::clamp(expected - expected / 16, bound + bound / 4 + 8, 4 * bound + 64));
}

}  // namespace

Dispatch::Dispatch(Tensor x, Tensor expertIds, DispatchOptions options)
    : Delivery(CallKind::kDispatch, options.masked, std::move(x),
               {std::move(options.scales), std::move(options.weights), options.tag}),
      expertIds_(std::move(expertIds)),
      options_(std::move(options)) {}

void Dispatch::prepare() {
  const Placement& placement = options_.placement.value();
  checkPlacement(placement, context().topology.ranks());
  const std::size_t localExperts = placement.expertsOf(context().rank).size();
  checkDispatch(Device::cpu(), x_, expertIds_, cargo_, options_, localExperts);
  signPlanning(signature(), expertIds_, options_);

  tables_ = std::make_shared<plan::RouteTables>();
  plan::RouteTables& tables = *tables_;
  tables.exchange = context().identity;
  tables.call = number();
  tables.atlas = context().atlasFor(placement);
  tables.shape = {options_.layout, options_.alignment, options_.capacity, options_.expertStride};
  tables.topk = static_cast<int>(expertIds_.cols);
  tables.masked = isMasked();
  tables.weighted = cargo_.weights.has_value();
  tables.inbound = plan::Inbound(placement.ranks(), localExperts);
  tables.memberSizes.resize(paths().members.size());

  outbound_.emplace(expertIds_, *tables.atlas, paths());
  tables.shipments = std::move(outbound_->shipments);
  for (const int source : paths().held.front()) {
    cursors_.emplace_back(*tables.atlas, options_.layout, paths().reach(tables.legs.size()));
    tables.legs.push_back({.source = source});
  }
  plan::Leg& own = tables.legs.front();
  own.tokens = static_cast<std::int32_t>(x_.rows);
  own.slots = std::move(outbound_->slots);
  takeOn(Route(tables_), outbound_->ids.data());
  if (cargo_.weights) {
    own.weights.resize(own.slots.size());
    base::copyBytes(own.weights.data(), cargo_.weights->data, own.weights.size() * sizeof(float));
  }

  if (!paths().remotes.empty() && !isMasked()) {
    heaviest_ = outbound_->heaviestLoad(placement, tables.shape);
    leaseAhead();
  }
}

// A grant that fails reaches only the owner's node. To spare other nodes the wait for a verdict, each rank commits
// an output for as much as recent calls brought, and says so in its header.
void Dispatch::leaseAhead() {
  plan::Load load = context().expectedLoad;
  const plan::Extent extent = plan::extentFor(load, tables_->shape, tables_->inbound.experts());
  double bytes = static_cast<double>(load.records) * static_cast<double>(sizes_.ids + sizes_.weights);
  for (const plan::RowRange range : extent.filled)
    bytes += static_cast<double>(range.count) * static_cast<double>(sizes_.row + sizes_.scales);
  if (load.rows <= 0 || bytes > kMaxLeaseAheadBytes) return;
  try {
    output_.emplace(context().heap(), sizes_, extent);
    room_ = load;
  } catch (const Error& error) {
    if (error.breaksExchange()) throw;  // Otherwise the real output, which is smaller, may still fit.
  }
}

Post::When Dispatch::writeBody(int peer, base::Encoder& out) {
  Counts& counts = context().counts;
  const int gateway = paths().gatewayIndexOf[peer];
  counts.heaviest = heaviest_;
  counts.room = room_;
  counts.tokens = outbound_->tokensTo[peer];
  counts.forwarded = gateway >= 0 && paths().gateways[gateway] == peer
                         ? static_cast<std::int32_t>(tables_->shipments[gateway].size())
                         : 0;
  const std::span<const int> experts = tables_->atlas->placement().expertsOf(peer);
  counts.selections.resize(experts.size());
  std::transform(experts.begin(), experts.end(), counts.selections.begin(),
                 [&](int expert) { return outbound_->selections[expert]; });
  encode(out, counts);
  return Delivery::writeBody(peer, out);
}

void Dispatch::readBody(int peer, base::Decoder& in) {
  Counts& counts = context().counts;
  decode(in, counts);
  tables_->inbound.add(peer, counts.tokens, counts.selections);
  bound_ = {bound_.rows + counts.heaviest.rows, bound_.records + counts.heaviest.records};
  leastRoom_ = {std::min(leastRoom_.rows, counts.room.rows), std::min(leastRoom_.records, counts.room.records)};
  if (counts.forwarded == 0) return;

  const auto leg = std::find_if(tables_->legs.begin() + 1, tables_->legs.end(),
                                [&](const plan::Leg& each) { return each.source == peer; });
  if (leg == tables_->legs.end() || counts.forwarded > plan::kMaxRows / tables_->topk) {
    throw Error(ErrorCode::kProtocol, "it announced rows that this rank cannot forward");
  }
  leg->tokens = counts.forwarded;
}

void Dispatch::provideOutput() {
  plan::Load& expected = context().expectedLoad;
  expected = {track(expected.rows, bound_.rows), track(expected.records, bound_.records)};
  const bool leasedAhead = output_ && bound_.fitsIn(room_);
  if (!leasedAhead) output_.reset();

  const plan::Extent& extent = tables_->inbound.extent;
  tables_->inbound.arrange(tables_->shape);
  if (!leasedAhead) {
    output_.emplace(context().heap(), sizes_, extent);
  } else if (!plan::Load{extent.rows, extent.records}.fitsIn(output_->size())) {
    throw Error(ErrorCode::kProtocol, "the ranks' counts exceed the bounds that they announced");
  }
}

void Dispatch::writeShares(int member, std::vector<std::int32_t>& shares) const {
  for (const int source : paths().held[member]) tables_->inbound.appendShare(source, shares);
}

void Dispatch::readShares(int member, const Grant& grant) {
  std::span<const std::int32_t> shares = grant.shares;
  plan::Load& used = tables_->memberSizes[member];
  for (std::size_t leg = 0; leg < cursors_.size(); ++leg) {
    if (static_cast<std::size_t>(member) >= paths().reach(leg)) break;
    const plan::Load end = cursors_[leg].grant(member, grant.size, shares);
    used = {std::max(used.rows, end.rows), std::max(used.records, end.records)};
  }
}

void Dispatch::placeOwnTokens() {
  cursors_.front().shift(*outbound_, paths(), tables_->legs.front().slots);
  // Only now are the forwarded legs sized, so that no peer's word alone decides how much is allocated.
  std::int64_t granted = 0;
  for (const plan::Load& size : tables_->memberSizes) granted += size.records;
  for (std::size_t index = 1; index < cursors_.size(); ++index) {
    plan::Leg& leg = tables_->legs[index];
    if (leg.tokens > granted || (leg.tokens == 0 && !cursors_[index].exhausted())) {
      base::blaming(leg.source, [] { throw Error(ErrorCode::kProtocol, "its counts of rows and tokens disagree"); });
    }
    leg.slots.resize(static_cast<std::size_t>(leg.tokens) * tables_->topk);
    if (cargo_.weights) leg.weights.resize(leg.slots.size());
  }
}

void Dispatch::placeForwarded(std::size_t index, std::int32_t position, const TokenView& token) {
  plan::Leg& leg = tables_->legs[index];
  const std::size_t topk = tables_->topk;
  if (token.index < position) throw Error(ErrorCode::kProtocol, "it sent an impossible token index");
  cursors_[index].place({reinterpret_cast<const std::int32_t*>(token.ids), topk}, &leg.slots[position * topk]);
  if (cargo_.weights) base::copyBytes(&leg.weights[position * topk], token.weights, sizes_.weights);
  if (position + 1 == leg.tokens && !cursors_[index].exhausted()) {
    throw Error(ErrorCode::kProtocol, "it sent fewer rows than it announced");
  }
}

void Dispatch::completeRoute() {
  output_->readRecords(*tables_, context().masked);
  context().countLoads(tables_->atlas->placement(), tables_->inbound.counts);
  context().tracer.countRows(tables_->inbound);
}

}  // namespace crossdock::exchange
