#pragma once

// The steps of balance(). They use whole numbers, and limit their effort by counting steps, so that no result depends
// on the machine. Experts are numbered here from the heaviest to the lightest.

#include <cstdint>
#include <span>
#include <vector>

namespace crossdock::plan {

/// Experts to be dealt to ranks, each of which must get from `fewest` to `most` of them.
class Packing {
 public:
  /// `descending` holds the experts' loads.
  Packing(std::span<const std::int64_t> descending, int rankCount, int fewestEach, int mostEach)
      : experts(static_cast<int>(descending.size())), ranks(rankCount), fewest(fewestEach), most(mostEach) {
    for (const std::int64_t load : descending) before_.push_back(before_.back() + load);
  }

  [[nodiscard]] std::int64_t load(int expert) const { return before_[expert + 1] - before_[expert]; }
  /// The summed load of that many experts. A count below 0 stands for none.
  [[nodiscard]] std::int64_t heaviest(std::int64_t count) const { return before_[count < 0 ? 0 : count]; }
  [[nodiscard]] std::int64_t lightest(std::int64_t count) const {
    return count < 0 ? 0 : before_.back() - heaviest(experts - count);
  }

  int experts;
  int ranks;
  int fewest;
  int most;

 private:
  std::vector<std::int64_t> before_{0};
};

/// A load that the busiest rank reaches in every placement.
[[nodiscard]] std::int64_t boundOnMaxLoad(const Packing& packing);

/// Each expert's rank, if the heaviest expert left always goes to the least loaded rank that has room.
[[nodiscard]] std::vector<int> dealGreedily(const Packing& packing);

/// Lets ranks trade one or two experts at a time, until the busiest is down to `target` or no trade evens out a pair.
void improveByTrades(const Packing& packing, std::int64_t target, std::vector<int>& rankOf);

/// Looks through the placements of a small packing for better ones. Returns true if it has proven `rankOf` the best.
[[nodiscard]] bool improveBySearch(const Packing& packing, std::int64_t target, std::vector<int>& rankOf);

}  // namespace crossdock::plan
