#include "exchange/mesh.hpp"

#include <algorithm>

namespace crossdock::exchange {

void Post::addPeer(base::Pipe& pipe) { peers_.emplace_back(pipe); }

void Post::send(int peer, MessageType type, std::uint64_t call, base::Bytes bytes, When when) {
  Channel& channel = peers_[peer].channel;
  channel.send(type, call, bytes);
  if (when == When::kNow) channel.flush();
  track(peer);
}

void Post::commit(int peer, MessageType type, std::uint64_t call, std::size_t bytes) {
  peers_[peer].channel.commit(type, call, bytes);
  peers_[peer].channel.flush();
  track(peer);
}

void Post::track(int peer) {
  Peer& state = peers_[peer];
  if (!state.channel.drained() && !std::exchange(state.listed, true)) undrained_.push_back(peer);
}

bool Post::flush() {
  bool moved = std::exchange(gathering_, false);
  if (undrained_.empty()) return moved;
  std::erase_if(undrained_, [&](int peer) {
    Peer& state = peers_[peer];
    moved = state.channel.flush() || moved;
    state.listed = !state.channel.drained();
    return !state.listed;
  });
  return moved;
}

void Post::forget(int peer) {
  std::erase(undrained_, peer);
  peers_[peer].listed = false;
}

void Post::discardBefore(std::uint64_t call) {
  for (int peer = 0; peer < static_cast<int>(peers_.size()); ++peer) static_cast<void>(peek(peer, call));
}

Mesh::Mesh(std::unique_ptr<node::Home> home, std::vector<std::unique_ptr<node::Neighbour>> neighbours,
           std::unique_ptr<net::Network> network)
    : home_(std::move(home)), neighbours_(std::move(neighbours)), network_(std::move(network)) {
  for (int rank = 0; rank < ranks(); ++rank) {
    const auto pipe = [&](base::Lane lane) -> base::Pipe& {
      return neighbours_[rank] ? neighbours_[rank]->pipe(lane) : network_->pipe(rank, lane);
    };
    calls_.addPeer(pipe(base::Lane::kCalls));
    watch_.addPeer(pipe(base::Lane::kWatch));
  }
}

bool Mesh::flush() {
  const bool moved = calls_.flush();
  watch_.flush();
  if (network_) network_->settle();
  return moved;
}

void Mesh::sleep(std::chrono::microseconds limit) {
  constexpr std::chrono::microseconds kNap{100};
  descriptors_.assign(1, {home_->doorbell().descriptor(), POLLIN, 0});
  if (network_) {
    const std::span<const int> descriptors = network_->prepareToSleep();
    for (const int descriptor : descriptors) descriptors_.push_back({descriptor, POLLIN, 0});
    if (descriptors.empty()) limit = std::min(limit, kNap);
  }
  const timespec timeout{limit.count() / 1'000'000, limit.count() % 1'000'000 * 1000};
  ppoll(descriptors_.data(), descriptors_.size(), &timeout, nullptr);
}

}  // namespace crossdock::exchange
