#pragma once

// Step three of planning: a holder deals the granted rows to a source's tokens, in order.

#include <cstdint>
#include <span>
#include <vector>

#include "plan/atlas.hpp"
#include "plan/inbound.hpp"
#include "plan/outbound.hpp"
#include "plan/slot.hpp"
#include "plan/table.hpp"

namespace crossdock::plan {

/// The tokens of one source that one rank holds: all its own, or those that it forwards.
struct Leg {
  int source = 0;
  std::int32_t tokens = 0;
  Table<Slot> slots{};     ///< [tokens, K]
  Table<float> weights{};  ///< [tokens, K], if the dispatch carried any.
};

/// The next free row of each of a node's experts, for one leg.
class Cursors {
 public:
  /// The leg may write to the first `reach` members.
  Cursors(const Atlas& atlas, Layout layout, std::size_t reach);

  /// Takes this leg's share, as Inbound::appendShare wrote it, off the front of `shares`.
  /// Throws kProtocol unless it lies within an output of `size`. Returns where in the output it ends.
  Load grant(std::size_t member, const Load& size, std::span<const std::int32_t>& shares);

  /// For the holder's own leg, whose `slots` Outbound has numbered from 0. Throws kProtocol unless the grants match.
  void shift(const Outbound& outbound, const Paths& paths, std::span<Slot> slots) const;
  /// For a forwarded leg: fills a slot per id, for its next token. Throws kProtocol for a bad id, or one past its
  /// grant.
  void place(std::span<const std::int32_t> ids, Slot* slots);
  /// Whether every granted row has been dealt, so that none is left unwritten.
  [[nodiscard]] bool exhausted() const;

 private:
  struct Span {
    std::int32_t next = 0;
    std::int32_t end = 0;
  };
  struct Member {
    Span records;
    std::int32_t lastToken = -1;
    bool granted = false;
  };

  const Atlas* atlas_;
  Layout layout_;
  std::vector<Member> members_;
  std::vector<Span> experts_;
  Table<std::size_t> reachable_;
  std::int32_t token_ = 0;
};

}  // namespace crossdock::plan
