#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <vector>

namespace crossdock {

/// Which rank owns each expert. Immutable and cheap to copy.
/// A rank's *local* experts are its experts in ascending order, numbered from 0. A rank may own none.
class Placement {
 public:
  static constexpr int kMaxExperts = 1 << 24;
  static constexpr int kMaxRanks = 1 << 16;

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

}  // namespace crossdock
