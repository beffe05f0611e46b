#include <algorithm>

#include "plan/balance.hpp"

namespace crossdock::plan {
namespace {

/// Branch and bound over the experts, heaviest first.
class PlacementSearch {
 public:
  PlacementSearch(const Packing& packing, std::int64_t target, std::vector<int>& best)
      : packing_(packing), target_(target), best_(best), trial_(best.size()), shares_(packing.ranks) {
    std::vector<std::int64_t> loads(packing.ranks);
    for (int expert = 0; expert < packing.experts; ++expert) {
      bestLoad_ = std::max(bestLoad_, loads[best[expert]] += packing.load(expert));
    }
  }

  /// Returns false if it gave up.
  bool run() {
    place(0, 0, packing_.experts - packing_.fewest * packing_.ranks);
    return stepsLeft_ > 0;
  }

 private:
  struct Share {
    std::int64_t load = 0;
    int experts = 0;

    friend bool operator==(const Share&, const Share&) = default;
  };

  /// `spare` experts may still go to ranks that have their fewest already.
  void place(int expert, std::int64_t maxLoad, int spare) {
    if (expert == packing_.experts) {
      best_ = trial_;
      bestLoad_ = maxLoad;
      return;
    }
    for (auto share = shares_.begin(); share != shares_.end(); ++share) {
      if (bestLoad_ <= std::max(maxLoad, target_) || --stepsLeft_ <= 0) return;
      const Share before = *share;
      const Share after{before.load + packing_.load(expert), before.experts + 1};
      const int spareAfter = spare - (after.experts > packing_.fewest ? 1 : 0);
      if (after.experts > packing_.most || spareAfter < 0) continue;
      if (after.load + packing_.lightest(packing_.fewest - after.experts) >= bestLoad_) continue;
      // A rank just like one that was tried leads to the same loads.
      if (std::find(shares_.begin(), share, before) != share) continue;
      *share = after;
      trial_[expert] = static_cast<int>(share - shares_.begin());
      place(expert + 1, std::max(maxLoad, after.load), spareAfter);
      *share = before;
    }
  }

  const Packing& packing_;
  std::int64_t target_;
  std::vector<int>& best_;
  std::int64_t bestLoad_ = 0;
  std::vector<int> trial_;
  std::vector<Share> shares_;
  std::int64_t stepsLeft_ = 1'000'000;
};

}  // namespace

bool improveBySearch(const Packing& packing, std::int64_t target, std::vector<int>& rankOf) {
  // With more, the search would get nowhere in its steps.
  constexpr int kMostExperts = 32;
  return packing.experts <= kMostExperts && PlacementSearch(packing, target, rankOf).run();
}

}  // namespace crossdock::plan
