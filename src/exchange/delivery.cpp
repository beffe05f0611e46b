#include "exchange/delivery.hpp"

#include <algorithm>

#include "exchange/checks.hpp"
#include "exchange/signatures.hpp"
#include "exchange/tensors.hpp"

namespace crossdock::exchange {

Delivery::Delivery(Tensor x, Route route, Cargo cargo)
    : Delivery(CallKind::kRepeatedDispatch, maskingOf(route), std::move(x), std::move(cargo)) {
  route_ = std::move(route);
}

Delivery::Delivery(CallKind kind, std::optional<bool> masked, Tensor x, Cargo cargo)
    : Operation(kind, masked), x_(std::move(x)), cargo_(std::move(cargo)) {}

void Delivery::prepare() {
  checkRoute(route_, context().identity.get());
  checkRepeatedDispatch(Device::cpu(), x_, route_, cargo_);
  signature()[Signature::kRoute] = static_cast<std::int64_t>(route().call);
  takeOn(route_, std::nullopt);
  output_.emplace(context().heap(), sizes_, route().inbound.extent);
}

void Delivery::takeOn(Route planned, std::optional<const std::int32_t*> ids) {
  route_ = std::move(planned);
  ids_ = ids.value_or(nullptr);
  packColumns(x_);
  if (cargo_.scales) packColumns(*cargo_.scales);
  if (cargo_.weights) packTable(*cargo_.weights);
  sizes_ = {.ids = ids ? route().topk * sizeof(std::int32_t) : 0,
            .weights = cargo_.weights ? cargo_.weights->rowBytes() : 0,
            .scales = cargo_.scales ? cargo_.scales->rowBytes() : 0,
            .row = x_.rowBytes()};
  scatter_.emplace(sizes_, route().shape.layout, paths().members.size());
  for (Scatter::Scratch& scratch : context().scratches) scratch.fit(route().topk);
  shipped_.resize(route().shipments.size());
  written_.resize(route().legs.size());
  signCargo(signature(), x_, cargo_);
}

Post::When Delivery::writeBody(int peer, base::Encoder& /*out*/) {
  const int gateway = paths().gatewayIndexOf[peer];
  return gateway >= 0 && paths().gateways[gateway] == peer && isShipping(gateway) ? Post::When::kHeld
                                                                                  : Post::When::kNow;
}

void Delivery::writeShares(int /*member*/, std::vector<std::int32_t>& /*shares*/) const {}

void Delivery::readShares(int member, const Grant& grant) {
  if (!route().memberSizes[member].fitsIn(grant.size))
    throw Error(ErrorCode::kProtocol, "its output is too small for the route");
}

void Delivery::placeForwarded(std::size_t /*leg*/, std::int32_t /*position*/, const TokenView& /*token*/) {}

TokenView Delivery::ownToken(std::int32_t token) const {
  return {token, reinterpret_cast<const std::byte*>(ids_) + token * sizes_.ids,
          cargo_.weights ? cargo_.weights->row(token) : nullptr, cargo_.scales ? cargo_.scales->row(token) : nullptr,
          x_.row(token)};
}

bool Delivery::isShipping(std::size_t gateway) const {
  return shipped_[gateway] < route().shipments[gateway].size() && context().masked[paths().gateways[gateway]] == 0;
}

bool Delivery::isReceiving(std::size_t leg) const {
  return written_[leg] < route().legs[leg].tokens && context().masked[route().legs[leg].source] == 0;
}

bool Delivery::rowsAreDone() const {
  if (!refusals_.empty()) return true;
  for (std::size_t leg = 0; leg < written_.size(); ++leg) {
    if (isReceiving(leg)) return false;
  }
  return true;
}

bool Delivery::advance() {
  // Tokens leave before any header has come, so that a small batch costs one network hop.
  bool moved = phase() != Phase::kRows && ship();
  if (phase() == Phase::kHeaders) {
    if (!allAgree()) return moved;
    sendGrants();
  }
  const auto takeGrant = [this](int owner, base::Decoder& in) { readGrant(owner, in); };
  moved = remoteGrants_.call(context(), number(), takeGrant) || moved;
  if (phase() == Phase::kGrants) {
    moved = nodeGrants_.call(context(), number(), takeGrant) || moved;
    if (!nodeGrants_.complete()) return moved;
    beginRows();
  }

  for (const int rank : context().maskedRanks) {
    if (paths().memberOf[rank] >= 0) scatter_->skip(paths().memberOf[rank]);
  }
  moved = forward() || moved;
  if (phase() == Phase::kRows) {
    // Scattering hides the fetch of its tokens behind its stores, and packing then finds them in the cache.
    moved = writeOwnSlice() || moved;
    moved = ship() || moved;
    if (!rowsAreDone()) return moved;
    tellNode(MessageType::kDone);
    enter(Phase::kDone);
    moved = true;
  }

  moved = done_.call(context(), number()) || moved;
  if (!done_.complete() || !remoteGrants_.complete()) return moved;
  for (std::size_t gateway = 0; gateway < shipped_.size() && refusals_.empty(); ++gateway) {
    if (isShipping(gateway)) return moved;
  }
  conclude();
  return true;
}

void Delivery::listBlockers(std::vector<int>& ranks) const {
  if (phase() == Phase::kGrants) return nodeGrants_.listWaiting(ranks);
  remoteGrants_.listWaiting(ranks);
  if (phase() == Phase::kDone) done_.listWaiting(ranks);
  if (!refusals_.empty()) return;
  for (std::size_t leg = 1; leg < written_.size(); ++leg) {
    if (isReceiving(leg)) ranks.push_back(route().legs[leg].source);
  }
  for (std::size_t gateway = 0; gateway < shipped_.size(); ++gateway) {
    if (isShipping(gateway)) ranks.push_back(paths().gateways[gateway]);
  }
}

bool Delivery::ship() {
  if (shipped_.empty() || !refusals_.empty()) return false;
  const std::size_t wireBytes = sizes_.wireBytes();
  std::size_t total = 0;
  for (std::size_t gateway = 0; gateway < shipped_.size(); ++gateway) {
    if (!isShipping(gateway)) continue;
    const int peer = paths().gateways[gateway];
    const std::span<std::byte> room = post().reserve(peer, wireBytes);
    const auto tokens = std::span(route().shipments[gateway]).subspan(shipped_[gateway]);
    const std::size_t count = std::min(tokens.size(), room.size() / wireBytes);
    if (count == 0) continue;
    for (std::size_t i = 0; i < count; ++i) ownToken(tokens[i]).toWire(room.data() + i * wireBytes, sizes_);
    post().commit(peer, MessageType::kRows, number(), count * wireBytes);
    shipped_[gateway] += count;
    total += count;
  }
  if (total == 0) return false;
  context().ledger.update(
      [&](Statistics& totals) { totals.networkRowBytesSent += total * (sizes_.row + sizes_.scales); });
  return true;
}

void Delivery::sendGrants() {
  enter(Phase::kGrants);
  Grant& grant = context().grant;
  grant.fault.reset();
  grant.shares.clear();
  try {
    provideOutput();
    grant.offset = output_->lease()->offset();
    grant.size = output_->size();
  } catch (const Error& error) {
    if (error.breaksExchange()) throw;
    grant.fault = Fault{error.code(), error.what()};
  }
  const auto send = [&](int rank) {
    encode(context().encoder.clear(), grant);
    post().send(rank, MessageType::kGrant, number(), context().encoder.bytes());
  };

  if (!paths().remotes.empty() && !outputsAreCertain()) {
    context().ledger.update([](Statistics& totals) { ++totals.extraRounds; });
    remoteGrants_.expect(paths().remotes, context());
    for (const int rank : remoteGrants_.waiting()) send(rank);
  }
  nodeGrants_.expect(paths().members, context());
  done_.expect(std::span(paths().members).subspan(1), context());
  for (auto rank = nodeGrants_.waiting().rbegin(); rank != nodeGrants_.waiting().rend(); ++rank) {
    grant.shares.clear();
    if (!grant.fault) writeShares(paths().memberOf[*rank], grant.shares);
    send(*rank);
  }
  if (!grant.fault) output_->fitTo(route());
}

void Delivery::readGrant(int owner, base::Decoder& in) {
  Grant& grant = context().grant;
  decode(in, grant);
  if (grant.fault) return refusals_.add(owner, nameOf(kind()), *grant.fault);
  const int member = paths().memberOf[owner];
  if (member < 0) return;
  const Planes planes(sizes_, grant.size);
  scatter_->aim(member, context().mesh->neighbour(owner)->resolve(grant.offset, planes.end), planes);
  readShares(member, grant);
}

void Delivery::beginRows() {
  enter(Phase::kRows);
  if (!refusals_.empty()) return;
  placeOwnTokens();
  // What this rank writes, if the routing is even.
  const plan::Inbound& inbound = route().inbound;
  std::size_t rows = route().legs.front().slots.size();
  if (route().shape.layout == Layout::kRank) rows = std::min(rows, x_.rows * paths().holderOf.size());
  scatter_->setStore(
      batch_.emplace(context().outputStores, std::max<std::size_t>(rows, inbound.extent.records) * sizes_.row).store());
}

bool Delivery::forward() {
  const std::size_t wireBytes = sizes_.wireBytes();
  const std::size_t topk = route().topk;
  bool moved = false;
  for (std::size_t index = 1; index < written_.size(); ++index) {
    if (!isReceiving(index)) continue;
    const plan::Leg& leg = route().legs[index];
    const Message* chunk = post().peek(leg.source, number(), MessageType::kRows);
    if (chunk == nullptr) continue;
    // After a refusal, chunks are dropped, since the source's own verdict may lie behind them.
    if (refusals_.empty()) {
      base::blaming(leg.source, [&] {
        const std::size_t count = chunk->bytes.size() / wireBytes;
        if (count * wireBytes != chunk->bytes.size() ||
            count > static_cast<std::size_t>(leg.tokens - written_[index])) {
          throw Error(ErrorCode::kProtocol, "it sent rows that it did not announce");
        }
        Scatter::Scratch& scratch = context().scratches.front();
        for (std::size_t i = 0; i < count; ++i) {
          const TokenView token = TokenView::onWire(chunk->bytes.data() + i * wireBytes, sizes_);
          const std::int32_t position = written_[index]++;
          placeForwarded(index, position, token);
          scatter_->write(token, {leg.slots.data() + position * topk, topk}, scratch);
        }
      });
      device::fenceStores();
    }
    post().pop(leg.source);
    moved = true;
  }
  return moved;
}

bool Delivery::writeOwnSlice() {
  if (!refusals_.empty() || !isReceiving(0)) return false;
  const plan::Leg& leg = route().legs.front();
  const std::size_t topk = route().topk;
  const std::size_t copies = route().shape.layout == Layout::kExpert ? topk : std::min(topk, paths().members.size());
  const std::size_t tokenBytes = copies * sizes_.row;
  const std::int64_t end = std::min<std::int64_t>(leg.tokens, written_[0] + context().sliceOf(tokenBytes));
  const auto write = [&](int worker, std::int64_t first, std::int64_t last) {
    Scatter::Scratch& scratch = context().scratches[worker];
    for (std::int64_t token = first; token < last; ++token) {
      scatter_->write(ownToken(static_cast<std::int32_t>(token)), {leg.slots.data() + token * topk, topk}, scratch);
    }
    device::fenceStores();
  };
  batch_->time([&] { context().workers.forEach(written_[0], end, tokenBytes, write); });
  if (end == leg.tokens) batch_->finish();
  written_[0] = static_cast<std::int32_t>(end);
  return true;
}

void Delivery::conclude() {
  if (!refusals_.empty()) {
    abandon();
    return finish(refusals_.toError());
  }
  std::vector<int> lateWriters = done_.unheard();
  std::erase_if(lateWriters, [this](int rank) { return context().mesh->neighbour(rank)->isHarmless(); });
  if (!lateWriters.empty()) {
    Output safe = output_->movedAway(context().heap(), route().inbound.extent);
    abandon();
    output_ = std::move(safe);
  }
  for (const int source : context().maskedRanks) output_->eraseSource(route().inbound, source);
  completeRoute();

  Dispatched result;
  output_->deliver(route(), context().masked, x_, cargo_.scales, result);
  result.route = route_;
  result.maskedRanks = context().maskedRanks;
  output_.reset();
  finish(std::move(result));
}

void Delivery::abandon() {
  if (output_) context().quarantine.hold(output_->lease(), done_.unheard());
  output_.reset();
}

}  // namespace crossdock::exchange
