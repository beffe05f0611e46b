#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "crossdock/reduction.hpp"
#include "crossdock/tensor.hpp"
#include "device/rows.hpp"
#include "plan/sum_order.hpp"

namespace crossdock::exchange {

/// One member's input to a combine, as this rank can read it.
struct Readable {
  const std::byte* rows = nullptr;
  std::size_t stride = 0;
  bool summed = false;            ///< It has a row per record, which is the record's sum on that rank.
  const float* values = nullptr;  ///< [records, K]
};

/// What is summed, and how, in one combine.
///
/// A token's rows on another node come back as *parts*, in the order of the slots that begin them. A part is as much
/// of the sum as the gateway can do alone: a slot's row, a rank's sum, or the node's.
struct Recipe {
  DType dtype = DType::kBF16;
  std::size_t cols = 0;
  std::size_t rowBytes = 0;
  std::size_t topk = 0;
  Reduction reduction{};  ///< With `perRank` set in the rank layout.
  bool nodeParts = false;
  const plan::Topology* topology = nullptr;
  std::vector<Readable> members{};
};

/// Works out one token's sums with the one kernel. Sums within sums go through rows that stay in the cache.
/// Each thread has its own, and keeps a device::IeeeMode while using it. `weights` are a token's K, or null.
class Summer {
 public:
  void prepare(const Recipe& recipe);

  /// The token's result. `parts[k]` is the part that slot k is in, or begins, if that slot is remote.
  void total(const plan::Slot* slots, const float* weights, const std::byte* const* parts,
             std::span<const Tensor> biases, std::int64_t token, std::byte* out, device::Store store);

  /// For a gateway, whose slots are all in its node.
  [[nodiscard]] std::size_t countParts(const plan::Slot* slots) const;
  void writeParts(const plan::Slot* slots, const float* weights, std::byte* out);

  /// For an owner: the sum of one record's own `rows`, of which those that are -1 belong to other ranks.
  void presum(const std::int32_t* rows, const float* weights, std::byte* out, device::Store store);

 private:
  [[nodiscard]] const std::byte* rowOf(const plan::Slot& slot) const {
    const Readable& member = recipe_->members[slot.member];
    return member.rows + static_cast<std::size_t>(member.summed ? slot.record : slot.row) * member.stride;
  }
  [[nodiscard]] std::byte* takeScratch();
  void sum(std::span<const device::Term> terms, std::byte* out, device::Store store = device::Store::kCached) const;

  // Each returns where the sum is: in `out` if it had to be computed there, or in scratch if `out` is null.
  const std::byte* rankSum(const plan::Slot* slots, std::int32_t first, const float* weights, std::byte* out);
  void gatherRanks(std::span<const plan::RankGroup> groups, const plan::Slot* slots, const float* weights,
                   const std::byte* const* parts, std::vector<device::Term>& terms);

  const Recipe* recipe_ = nullptr;
  std::vector<device::Term> slotTerms_;
  std::vector<device::Term> rankTerms_;
  std::vector<device::Term> finalTerms_;
  std::vector<plan::RankGroup> groups_;
  Tensor scratch_;
  std::int64_t scratchUsed_ = 0;
};

}  // namespace crossdock::exchange
