#include "exchange/weight_relay.hpp"

#include <algorithm>

namespace crossdock::exchange {

WeightRelay::WeightRelay(Context& context, std::uint64_t call, const plan::RouteTables& route, const float* own,
                         bool presums)
    : context_(context),
      call_(call),
      route_(route),
      paths_(context.paths(route.masked)),
      own_(own),
      legs_(route.legs.size()),
      presummers_(paths_.members.size()) {
  for (const plan::Leg& leg : std::span(route.legs).subspan(1)) {
    if (leg.tokens > 0) fromSources_.expect(leg.source);
  }
  if (!presums) return;
  lease_ = context.heap().lease(route.records.slotRows.size() * sizeof(float));
  fromNode_.expect(std::span(paths_.members).subspan(1), context);
}

void WeightRelay::addPresummer(int member, std::uint64_t offset) {
  const std::size_t bytes = route_.memberSizes[member].records * route_.topk * sizeof(float);
  presummers_[member] = context_.mesh->neighbour(paths_.members[member])->resolve(offset, bytes);
}

void WeightRelay::sendToGateways() const {
  const std::size_t topk = route_.topk;
  std::vector<float> weights;
  for (std::size_t gateway = 0; gateway < paths_.gateways.size(); ++gateway) {
    const int peer = paths_.gateways[gateway];
    if (route_.shipments[gateway].empty() || context_.masked[peer] != 0) continue;
    weights.clear();
    for (const std::size_t token : route_.shipments[gateway])
      weights.insert(weights.end(), own_ + token * topk, own_ + (token + 1) * topk);
    context_.mesh->calls().send(peer, MessageType::kWeights, call_, std::as_bytes(std::span(weights)));
  }
}

bool WeightRelay::advance() {
  bool moved = fromSources_.call(context_, call_, [this](int source, base::Decoder& in) { receive(source, in); });
  if (fromSources_.complete() && !relayed_) {
    writeToPresummers();
    moved = relayed_ = true;
  }
  return fromNode_.call(context_, call_) || moved;
}

void WeightRelay::receive(int source, base::Decoder& in) {
  const std::vector<int>& sources = paths_.held.front();
  const std::size_t leg = std::find(sources.begin(), sources.end(), source) - sources.begin();
  legs_[leg].resize(route_.legs[leg].slots.size());
  const base::Bytes bytes = in.take(legs_[leg].size() * sizeof(float));
  base::copyBytes(legs_[leg].data(), bytes.data(), bytes.size());
}

void WeightRelay::writeToPresummers() {
  for (const int rank : context_.maskedRanks) {
    if (paths_.memberOf[rank] >= 0) presummers_[paths_.memberOf[rank]] = nullptr;
  }
  if (std::all_of(presummers_.begin(), presummers_.end(), [](const std::byte* place) { return place == nullptr; }))
    return;

  const std::size_t topk = route_.topk;
  const std::size_t tokenBytes = topk * sizeof(float);
  for (std::size_t index = 0; index < route_.legs.size(); ++index) {
    const plan::Leg& leg = route_.legs[index];
    if (context_.masked[leg.source] != 0) continue;
    for (std::size_t token = 0; token < static_cast<std::size_t>(leg.tokens); ++token) {
      for (const plan::Slot& slot : std::span(&leg.slots[token * topk], topk)) {
        if (slot.leads == 0 || slot.member < 0 || presummers_[slot.member] == nullptr) continue;
        base::copyBytes(presummers_[slot.member] + slot.record * tokenBytes, ofLeg(index) + token * topk, tokenBytes);
      }
    }
  }
  for (std::size_t member = 1; member < presummers_.size(); ++member) {
    if (presummers_[member] != nullptr)
      context_.mesh->calls().send(paths_.members[member], MessageType::kWeights, call_);
  }
}

void WeightRelay::listAwaited(std::vector<int>& ranks) const {
  fromSources_.listWaiting(ranks);
  fromNode_.listWaiting(ranks);
}

void WeightRelay::abandon() { context_.quarantine.hold(std::move(lease_), fromNode_.unheard()); }

}  // namespace crossdock::exchange
