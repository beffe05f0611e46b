#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "crossdock/exchange.hpp"

namespace crossdock::tools {

/// What all ranks did in a round trip, as a mean over some that they profiled.
struct Activity {
  static constexpr std::array<std::string_view, 2> kCalls{"dispatch", "combine"};
  static constexpr std::array<std::string_view, 6> kPhases{"prepare", "headers", "staging", "rows", "done", "flush"};
  struct Spent {
    float seconds = 0;
    float waitSeconds = 0;
  };
  using Phases = std::array<std::array<Spent, kPhases.size()>, kCalls.size()>;

  std::int64_t roundTrips = 0;
  std::vector<int> nodeOfRank{};
  std::vector<std::string> hostOfRank{};  ///< Empty if there is only one.
  std::vector<float> rowsFrom{};          ///< [receiver, source]
  std::vector<float> waitSeconds{};       ///< [waiter, awaited]
  std::vector<Phases> phases{};           ///< Per rank.
  std::vector<double> expertLoads{};
  std::vector<int> rankOfExpert{};

  [[nodiscard]] int ranks() const { return static_cast<int>(nodeOfRank.size()); }
  [[nodiscard]] double rows(int source, int receiver) const { return rowsFrom[receiver * nodeOfRank.size() + source]; }
  [[nodiscard]] double waited(int waiter, int awaited) const {
    return waitSeconds[waiter * nodeOfRank.size() + awaited];
  }
};

/// Collective. Statistics::expertLoads, added up over the ranks.
[[nodiscard]] std::vector<std::int64_t> gatherExpertLoads(const Group& group, const Exchange& exchange);

/// Collective. The ranks' profiles hold `roundTrips`, before which the experts had `earlierLoads`, if any.
[[nodiscard]] Activity gatherActivity(const Group& group, const Exchange& exchange, std::int64_t roundTrips,
                                      std::span<const std::int64_t> earlierLoads = {});

}  // namespace crossdock::tools
