#pragma once

// The way back between nodes. A kRows message holds whole tokens, in the order in which they were shipped: each is its
// K row values, if the call has any, and then its parts (see Recipe).

#include <cstddef>
#include <cstdint>
#include <optional>
#include <vector>

#include "exchange/context.hpp"
#include "plan/route_tables.hpp"

namespace crossdock::exchange {

/// Fills `values` [K] for the slots that are in this node.
void gatherValues(const Recipe& recipe, const plan::Slot* slots, float* values);

/// A gateway's side: sums what it can of one source's tokens, straight into the ring.
class Returner {
 public:
  Returner(const plan::Leg& leg, const Recipe& recipe, bool withValues)
      : leg_(leg), recipe_(recipe), withValues_(withValues) {}

  [[nodiscard]] int source() const { return leg_.source; }
  [[nodiscard]] bool finished() const { return sent_ == leg_.tokens; }

  /// Builds the next message in the ring, and returns its size, or 0 if there is no room. `weights` are the leg's.
  [[nodiscard]] std::size_t pack(Context& context, const float* weights);
  /// Sends it.
  void commit(Context& context, std::uint64_t call, std::size_t bytes);

 private:
  const plan::Leg& leg_;
  const Recipe& recipe_;
  bool withValues_;
  std::int32_t sent_ = 0;
  std::int32_t packed_ = 0;
};

/// A source's side: finds each token's parts in what its gateways have sent, without copying them.
class Collector {
 public:
  Collector(Context& context, std::uint64_t call, const plan::RouteTables& route, const Recipe& recipe,
            bool withValues);

  /// A masked call may lose a gateway at any time and must then sum again, so it first copies out everything.
  /// True if more came.
  bool hoard();
  [[nodiscard]] bool isHoarding() const;
  void rewind();

  /// Sets `parts` [K] for the next token, and its remote `values` [K]. False if some have not come.
  bool take(const plan::Slot* slots, const std::byte** parts, float* values);
  /// Frees the messages that are used up. The parts taken so far become invalid.
  void release();
  void listAwaited(std::vector<int>& ranks) const;

 private:
  struct Feed {
    int gateway = 0;
    base::Decoder unread{base::Bytes()};
    bool holdsMessage = false;
    std::vector<std::byte> hoard{};
    std::size_t owedBytes = 0;
    // For the token being taken.
    std::uint64_t lastTake = 0;
    const std::byte* values = nullptr;
    const std::byte* nodePart = nullptr;
  };
  [[nodiscard]] bool owes(const Feed& feed) const {
    return feed.hoard.size() < feed.owedBytes && context_.masked[feed.gateway] == 0;
  }
  [[nodiscard]] Feed& feedOf(const plan::Slot& remote) { return feeds_[paths_.gatewayIndexOf[remote.rank]]; }
  bool refill(Feed& feed);

  Context& context_;
  const std::uint64_t call_;
  const plan::Paths& paths_;
  const Recipe& recipe_;
  const std::size_t valueBytes_;
  plan::Table<std::size_t> remoteSlots_;
  std::vector<Feed> feeds_;
  std::uint64_t takes_ = 0;
  std::optional<int> blocker_;
};

}  // namespace crossdock::exchange
