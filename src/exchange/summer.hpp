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

/// Works out one token's sums with the one kernel, whose inner sums are the ranks'. A node's sum goes through a row
/// that stays in the cache. Each thread has its own, and keeps a device::IeeeMode while using it.
class Summer {
 public:
  /// K of each.
  struct Token {
    const plan::Slot* slots;
    const float* weights;                     ///< May be null.
    const std::byte* const* parts = nullptr;  ///< For a remote slot that is a term or leads its rank: its part.

    [[nodiscard]] float weightOf(std::size_t slot) const { return weights != nullptr ? weights[slot] : 1.0F; }
  };

  void prepare(const Recipe& recipe, std::size_t biases);

  /// The result for token number `index`.
  void total(const Token& token, std::span<const Tensor> biases, std::int64_t index, std::byte* out,
             device::Store store);

  /// For a gateway, whose slots are all in its node.
  [[nodiscard]] std::size_t countParts(const plan::Slot* slots) const;
  void writeParts(const Token& token, std::byte* out);

  /// For an owner: the sum of one record's own `rows`, of which those that are -1 belong to other ranks.
  void presum(const std::int32_t* rows, const float* weights, std::byte* out, device::Store store);

 private:
  [[nodiscard]] const std::byte* rowOf(const plan::Slot& slot) const {
    const Readable& member = recipe_->members[slot.member];
    return member.rows + static_cast<std::size_t>(member.summed ? slot.record : slot.row) * member.stride;
  }
  [[nodiscard]] std::span<const plan::RankGroup> groupsOf(const Token& token);
  void sum(const device::Term* first, const device::Term* last, std::byte* out, device::Store store) const;
  void writePart(device::Term* first, const device::Term* last, std::byte* out) const;

  // These write the terms of ranks' sums at `out`, scribble on one more, and return their end.
  device::Term* appendRank(const Token& token, std::int32_t first, device::Term* out) const;
  device::Term* appendRanks(const Token& token, std::span<const plan::RankGroup> groups, device::Term* out) const;

  const Recipe* recipe_ = nullptr;
  std::vector<device::Term> terms_;
  std::vector<device::Term> nodeTerms_;
  std::vector<plan::RankGroup> groups_;
  Tensor nodeSums_;
};

}  // namespace crossdock::exchange
