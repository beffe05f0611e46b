#include <algorithm>
#include <array>
#include <functional>
#include <iterator>
#include <optional>
#include <set>
#include <tuple>
#include <utility>

#include "plan/balance.hpp"

namespace crossdock::plan {
namespace {

/// No, one or two experts that change rank together.
struct Bundle {
  std::int64_t load = 0;
  std::array<int, 2> experts{-1, -1};
};

struct Trade {
  Bundle given;
  Bundle taken;
};

class Traders {
 public:
  Traders(const Packing& packing, std::vector<int>& rankOf, int largestBundle)
      : packing_(packing), rankOf_(rankOf), largestBundle_(largestBundle), holdings_(packing.ranks) {
    for (int expert = packing.experts - 1; expert >= 0; --expert) holdings_[rankOf[expert]].experts.push_back(expert);
    for (int rank = 0; rank < packing.ranks; ++rank) takeStock(rank);
  }

  /// Every trade lowers the sum of the squared loads, so this ends even without its limit.
  void tradeDownTo(std::int64_t target) {
    constexpr std::int64_t kMostSteps = 4'000'000;
    steps_ = 0;
    // When the busiest rank is stuck, a trade among the others may give it a partner.
    for (auto giver = byLoad_.rbegin(); giver != byLoad_.rend() && steps_ < kMostSteps;) {
      if (byLoad_.rbegin()->first <= target) return;
      giver = relieve(giver->second) ? byLoad_.rbegin() : std::next(giver);
    }
  }

 private:
  struct Holding {
    std::vector<int> experts;  ///< Lightest first.
    std::int64_t load = 0;
    std::array<std::vector<Bundle>, 3> bundles;  ///< By size, and then lightest first.
  };

  void takeStock(int rank) {
    // A rank with more has so many single experts to offer that pairs add little.
    constexpr std::size_t kMostToPair = 32;
    Holding& holding = holdings_[rank];
    byLoad_.erase({holding.load, rank});
    holding.load = 0;
    holding.bundles = {std::vector<Bundle>(1), {}, {}};
    auto& [none, singles, pairs] = holding.bundles;
    for (const int expert : holding.experts) {
      const std::int64_t load = packing_.load(expert);
      if (largestBundle_ == 2 && holding.experts.size() <= kMostToPair) {
        for (const Bundle& other : singles) pairs.push_back({load + other.load, {expert, other.experts[0]}});
      }
      singles.push_back({load, {expert, -1}});
      holding.load += load;
    }
    std::stable_sort(pairs.begin(), pairs.end(), [](const Bundle& a, const Bundle& b) { return a.load < b.load; });
    byLoad_.emplace(holding.load, rank);
    steps_ += std::ssize(singles) + std::ssize(pairs);
  }

  /// Trades with the least loaded rank that can help.
  bool relieve(int giver) {
    for (auto other = byLoad_.begin(); other->first < holdings_[giver].load - 1; ++other) {
      const int partner = other->second;
      const std::optional<Trade> trade = bestTrade(holdings_[giver], holdings_[partner]);
      if (!trade) continue;
      hand(trade->given, giver, partner);
      hand(trade->taken, partner, giver);
      takeStock(giver);
      takeStock(partner);
      return true;
    }
    return false;
  }

  /// The trade that leaves the two most even, if any leaves both below what `giver` has now.
  std::optional<Trade> bestTrade(const Holding& giver, const Holding& taker) {
    const auto allowed = [&](std::int64_t count) { return count >= packing_.fewest && count <= packing_.most; };
    const std::int64_t lead = giver.load - taker.load;
    std::int64_t smallestLead = lead;
    std::optional<Trade> best;
    for (int gives = 1; gives <= largestBundle_; ++gives) {
      for (int takes = 0; takes <= largestBundle_; ++takes) {
        const int net = gives - takes;
        if (!allowed(std::ssize(giver.experts) - net) || !allowed(std::ssize(taker.experts) + net)) continue;
        auto given = giver.bundles[gives].begin();
        auto taken = taker.bundles[takes].begin();
        for (++steps_; given != giver.bundles[gives].end() && taken != taker.bundles[takes].end(); ++steps_) {
          const std::int64_t leadAfter = lead - 2 * (given->load - taken->load);
          if (const std::int64_t size = std::max(leadAfter, -leadAfter); size < smallestLead) {
            smallestLead = size;
            best = Trade{*given, *taken};
          }
          ++(leadAfter > 0 ? given : taken);
        }
      }
    }
    return best;
  }

  void hand(const Bundle& bundle, int from, int to) {
    for (const int expert : bundle.experts) {
      if (expert < 0) continue;
      std::erase(holdings_[from].experts, expert);
      std::vector<int>& experts = holdings_[to].experts;
      experts.insert(std::lower_bound(experts.begin(), experts.end(), expert, std::greater<>()), expert);
      rankOf_[expert] = to;
    }
  }

  const Packing& packing_;
  std::vector<int>& rankOf_;
  int largestBundle_;
  std::vector<Holding> holdings_;
  std::set<std::pair<std::int64_t, int>> byLoad_;
  std::int64_t steps_ = 0;
};

}  // namespace

std::vector<int> dealGreedily(const Packing& packing) {
  std::set<std::tuple<std::int64_t, int, int>> open;  // Load, experts, rank.
  for (int rank = 0; rank < packing.ranks; ++rank) open.emplace(0, 0, rank);
  // The experts that are not needed to give every rank its fewest.
  std::int64_t spare = packing.experts - std::int64_t{packing.fewest} * packing.ranks;
  std::vector<int> rankOf;
  while (std::ssize(rankOf) < packing.experts) {
    const auto [load, count, rank] = open.extract(open.begin()).value();
    if (count >= packing.fewest) {
      if (count == packing.most || spare == 0) continue;
      --spare;
    }
    open.emplace(load + packing.load(static_cast<int>(rankOf.size())), count + 1, rank);
    rankOf.push_back(rank);
  }
  return rankOf;
}

void improveByTrades(const Packing& packing, std::int64_t target, std::vector<int>& rankOf) {
  // Single experts are much cheaper to try, and do most of the work.
  for (const int largestBundle : {1, 2}) Traders(packing, rankOf, largestBundle).tradeDownTo(target);
}

}  // namespace crossdock::plan
