#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <vector>

namespace crossdock {

/// Which rank owns each expert. Immutable and cheap to copy.
/// A rank's *local* experts are its experts in ascending order, numbered from 0. A rank may own none.
class Placement {
 public:
  static constexpr int kMaxExperts = 1 << 24;
  static constexpr int kMaxRanks = 1 << 16;
  /// Of all experts together, so that every sum is exact in a double and in JSON.
  static constexpr std::int64_t kMaxTotalLoad = std::int64_t{1} << 53;

  /// `rankOfExpert[e]` owns expert e. Throws kInvalidArgument.
  Placement(std::vector<int> rankOfExpert, int ranks);
  /// Consecutive blocks; the first `experts % ranks` ranks own one more. Throws kInvalidArgument.
  [[nodiscard]] static Placement blocks(int experts, int ranks);

  /// The placement among `survivors` (ascending), renumbered from 0. Their experts stay where they are, and each
  /// orphan goes to the survivor with the fewest.
  [[nodiscard]] Placement among(std::span<const int> survivors) const;

  [[nodiscard]] int experts() const { return static_cast<int>(tables_->rankOf.size()); }
  [[nodiscard]] int ranks() const { return static_cast<int>(tables_->first.size()) - 1; }
  [[nodiscard]] int rankOf(int expert) const { return tables_->rankOf[expert]; }
  [[nodiscard]] int localIndexOf(int expert) const { return tables_->localIndexOf[expert]; }
  [[nodiscard]] std::span<const int> expertsOf(int rank) const {
    return {tables_->byRank.data() + tables_->first[rank], tables_->byRank.data() + tables_->first[rank + 1]};
  }
  /// Per rank: the sum of its experts' loads. Throws kInvalidArgument for loads that balance() would refuse.
  [[nodiscard]] std::vector<std::int64_t> loadsOfRanks(std::span<const std::int64_t> expertLoads) const;
  /// Equal for equal placements.
  [[nodiscard]] std::uint64_t digest() const { return tables_->digest; }

 private:
  struct Tables {
    std::vector<int> rankOf;
    std::vector<int> localIndexOf;
    std::vector<int> byRank;
    std::vector<int> first;
    std::uint64_t digest = 0;
  };
  std::shared_ptr<const Tables> tables_;
};

struct BalanceOptions {
  /// Lets ranks own different numbers of experts, up to this many. Without it each rank owns as many as in
  /// Placement::blocks, and so needs no more memory for weights.
  std::optional<int> maxExpertsPerRank{};
};

struct Balanced {
  Placement placement;
  std::int64_t maxLoad = 0;     ///< The busiest rank's.
  std::int64_t lowerBound = 0;  ///< No placement that the options allow has a lower maxLoad.

  /// The most by which maxLoad can exceed the best possible, as a share of it. At 0 the placement is proven best.
  [[nodiscard]] double gap() const {
    return maxLoad == lowerBound ? 0 : static_cast<double>(maxLoad - lowerBound) / static_cast<double>(lowerBound);
  }
};

/// A placement whose busiest rank has as little load as can be found; Placement::blocks, unless another is better.
/// `expertLoads[e]` is how often expert e is chosen: Statistics::expertLoads, summed over the ranks. The result depends
/// on the arguments alone, so every rank can compute it for itself. Throws kInvalidArgument.
[[nodiscard]] Balanced balance(std::span<const std::int64_t> expertLoads, int ranks,
                               const BalanceOptions& options = {});

}  // namespace crossdock
