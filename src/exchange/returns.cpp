#include "exchange/returns.hpp"

#include <algorithm>
#include <cstring>

namespace crossdock::exchange {

void gatherValues(const Recipe& recipe, const plan::Slot* slots, float* values) {
  for (std::size_t k = 0; k < recipe.topk; ++k) {
    if (slots[k].member >= 0) values[k] = recipe.members[slots[k].member].values[slots[k].record * recipe.topk + k];
  }
}

std::size_t Returner::pack(Context& context, const float* weights) {
  const std::size_t topk = recipe_.topk;
  std::vector<float> values(withValues_ ? topk : 0);
  const std::size_t valueBytes = values.size() * sizeof(float);
  Summer& summer = context.summers.front();
  const auto bytesOf = [&](std::size_t token) {
    return valueBytes + summer.countParts(&leg_.slots[token * topk]) * recipe_.rowBytes;
  };

  const std::span<std::byte> room = context.mesh->calls().reserve(leg_.source, bytesOf(sent_));
  const device::IeeeMode mode;
  std::size_t used = 0;
  for (packed_ = sent_; packed_ < leg_.tokens; ++packed_) {
    const std::size_t bytes = bytesOf(packed_);
    if (bytes > room.size() - used) break;
    const plan::Slot* slots = &leg_.slots[packed_ * topk];
    if (withValues_) gatherValues(recipe_, slots, values.data());
    base::copyBytes(room.data() + used, values.data(), valueBytes);
    summer.writeParts({slots, weights != nullptr ? weights + packed_ * topk : nullptr},
                      room.data() + used + valueBytes);
    used += bytes;
  }
  return used;
}

void Returner::commit(Context& context, std::uint64_t call, std::size_t bytes) {
  context.mesh->calls().commit(leg_.source, MessageType::kRows, call, bytes);
  const std::size_t valueBytes = withValues_ ? (packed_ - sent_) * recipe_.topk * sizeof(float) : 0;
  context.ledger.update([&](Statistics& totals) { totals.networkRowBytesSent += bytes - valueBytes; });
  sent_ = packed_;
}

Collector::Collector(Context& context, std::uint64_t call, const plan::RouteTables& route, const Recipe& recipe,
                     bool withValues)
    : context_(context),
      call_(call),
      paths_(context.paths(route.masked)),
      recipe_(recipe),
      valueBytes_(withValues ? recipe.topk * sizeof(float) : 0),
      remoteSlots_(recipe.topk) {
  feeds_.reserve(paths_.gateways.size());
  for (const int gateway : paths_.gateways) feeds_.push_back({.gateway = gateway});
  if (!paths_.isDirect) return;
  for (const plan::Slot& slot : route.legs.front().slots) {
    if (slot.rank < 0 || slot.member >= 0) continue;
    if (slot.leads != 0) feedOf(slot).owedBytes += valueBytes_;
    if (slot.leads != 0 || !recipe.reduction.perRank) feedOf(slot).owedBytes += recipe.rowBytes;
  }
}

bool Collector::hoard() {
  Post& post = context_.mesh->calls();
  bool moved = false;
  for (Feed& feed : feeds_) {
    const Message* message = owes(feed) ? post.peek(feed.gateway, call_, MessageType::kRows) : nullptr;
    if (message == nullptr) continue;
    feed.hoard.reserve(feed.owedBytes);
    feed.hoard.insert(feed.hoard.end(), message->bytes.begin(), message->bytes.end());
    post.pop(feed.gateway);
    moved = true;
  }
  return moved;
}

bool Collector::isHoarding() const {
  return std::any_of(feeds_.begin(), feeds_.end(), [this](const Feed& feed) { return owes(feed); });
}

void Collector::rewind() {
  for (Feed& feed : feeds_) feed.unread = base::Decoder(feed.hoard);
}

bool Collector::refill(Feed& feed) {
  if (feed.holdsMessage) return false;
  const Message* message = context_.mesh->calls().peek(feed.gateway, call_, MessageType::kRows);
  if (message == nullptr) return false;
  feed.unread = base::Decoder(message->bytes);
  return feed.holdsMessage = true;
}

bool Collector::take(const plan::Slot* slots, const std::byte** parts, float* values) {
  const int everySlot = !recipe_.reduction.perRank || valueBytes_ != 0 ? 1 : 0;
  std::size_t count = 0;
  for (std::size_t k = 0; k < recipe_.topk; ++k) {
    remoteSlots_[count] = k;
    count +=
        static_cast<int>(slots[k].rank >= 0) & static_cast<int>(slots[k].member < 0) & (everySlot | slots[k].leads);
  }
  const std::span remote(remoteSlots_.data(), count);
  for (const std::size_t k : remote) {
    Feed& feed = feedOf(slots[k]);
    if (feed.unread.empty() && !refill(feed)) {
      blocker_ = feed.gateway;
      return false;
    }
  }
  blocker_.reset();
  ++takes_;
  for (const std::size_t k : remote) {
    Feed& feed = feedOf(slots[k]);
    base::blaming(feed.gateway, [&] {
      if (std::exchange(feed.lastTake, takes_) != takes_) {
        feed.values = feed.unread.take(valueBytes_).data();
        if (recipe_.nodeParts) feed.nodePart = feed.unread.take(recipe_.rowBytes).data();
      }
      if (recipe_.nodeParts) {
        parts[k] = feed.nodePart;
      } else if (slots[k].leads != 0 || !recipe_.reduction.perRank) {
        parts[k] = feed.unread.take(recipe_.rowBytes).data();
      }
    });
    if (valueBytes_ != 0) std::memcpy(values + k, feed.values + k * sizeof(float), sizeof(float));
  }
  return true;
}

void Collector::release() {
  for (Feed& feed : feeds_) {
    if (feed.unread.empty() && std::exchange(feed.holdsMessage, false)) context_.mesh->calls().pop(feed.gateway);
  }
}

void Collector::listAwaited(std::vector<int>& ranks) const {
  if (blocker_) ranks.push_back(*blocker_);
  for (const Feed& feed : feeds_) {
    if (owes(feed)) ranks.push_back(feed.gateway);
  }
}

}  // namespace crossdock::exchange
