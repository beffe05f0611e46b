#include "exchange/summer.hpp"

#include <algorithm>

#include "base/codec.hpp"

namespace crossdock::exchange {

using device::Store;
using device::Term;
using plan::RankGroup;
using plan::Slot;

void Summer::prepare(const Recipe& recipe) {
  recipe_ = &recipe;
  slotTerms_.resize(recipe.topk);
  groups_.resize(2 * recipe.topk);
  if (!recipe.reduction.perRank) return;
  // A sum for each of a token's ranks, and one for each node that has several.
  const auto rows = 2 * std::min<std::int64_t>(static_cast<std::int64_t>(recipe.topk), recipe.topology->ranks());
  const auto cols = static_cast<std::int64_t>(base::roundUp<std::size_t>(recipe.rowBytes, 64));
  if (scratch_.rows < rows || scratch_.cols < cols) {
    scratch_ = Tensor::empty(DType::kUInt8, std::max(rows, scratch_.rows), std::max(cols, scratch_.cols));
  }
}

std::byte* Summer::takeScratch() { return scratch_.row(scratchUsed_++); }

void Summer::sum(std::span<const Term> terms, std::byte* out, Store store) const {
  device::sumRows(recipe_->dtype, terms, out, recipe_->cols, store);
}

const std::byte* Summer::rankSum(const Slot* slots, std::int32_t first, const float* weights, std::byte* out) {
  const Readable& member = recipe_->members[slots[first].member];
  if (member.summed) return rowOf(slots[first]);
  std::size_t count = 0;
  for (std::size_t k = first; k < recipe_->topk; ++k) {
    const bool here = slots[k].rank == slots[first].rank;
    slotTerms_[count] = {member.rows + (here ? slots[k].row : 0) * member.stride,
                         weights != nullptr ? weights[k] : 1.0F};
    count += here ? 1 : 0;
  }
  if (out == nullptr) out = takeScratch();
  sum({slotTerms_.data(), count}, out);
  return out;
}

void Summer::gatherRanks(std::span<const RankGroup> groups, const Slot* slots, const float* weights,
                         const std::byte* const* parts, std::vector<Term>& terms) {
  for (const RankGroup& group : groups) {
    terms.push_back({slots[group.slot].member < 0 ? parts[group.slot] : rankSum(slots, group.slot, weights, nullptr)});
  }
}

void Summer::total(const Slot* slots, const float* weights, const std::byte* const* parts,
                   std::span<const Tensor> biases, std::int64_t token, std::byte* out, Store store) {
  finalTerms_.clear();
  for (const Tensor& bias : biases) finalTerms_.push_back({bias.row(token)});
  if (!recipe_->reduction.perRank) {
    for (std::size_t k = 0; k < recipe_->topk; ++k) {
      if (slots[k].rank < 0) continue;
      finalTerms_.push_back({slots[k].member < 0 ? parts[k] : rowOf(slots[k]), weights != nullptr ? weights[k] : 1.0F});
    }
    return sum(finalTerms_, out, store);
  }

  // Rounding a sum that is already rounded changes no bit that a later sum could show, so a node's sum is skipped
  // when it has one term, or is the final sum's only one.
  scratchUsed_ = 0;
  std::span<const RankGroup> groups =
      plan::orderGroups({slots, recipe_->topk}, recipe_->reduction, *recipe_->topology, groups_.data());
  while (!groups.empty()) {
    std::size_t size = 1;
    while (size < groups.size() && groups[size].nodeKey == groups.front().nodeKey) ++size;
    const bool alone = finalTerms_.empty() && size == groups.size();
    if (recipe_->nodeParts && slots[groups.front().slot].member < 0) {
      finalTerms_.push_back({parts[groups.front().slot]});
    } else if (!recipe_->reduction.perNode || size == 1 || alone) {
      gatherRanks(groups.first(size), slots, weights, parts, finalTerms_);
    } else {
      rankTerms_.clear();
      gatherRanks(groups.first(size), slots, weights, parts, rankTerms_);
      std::byte* nodeSum = takeScratch();
      sum(rankTerms_, nodeSum);
      finalTerms_.push_back({nodeSum});
    }
    groups = groups.subspan(size);
  }
  sum(finalTerms_, out, store);
}

std::size_t Summer::countParts(const Slot* slots) const {
  if (recipe_->nodeParts) return 1;
  return std::count_if(slots, slots + recipe_->topk, [this](const Slot& slot) {
    return recipe_->reduction.perRank ? slot.leads != 0 : slot.rank >= 0;
  });
}

void Summer::writeParts(const Slot* slots, const float* weights, std::byte* out) {
  if (recipe_->nodeParts) {
    scratchUsed_ = 0;
    const auto groups =
        plan::orderGroups({slots, recipe_->topk}, recipe_->reduction, *recipe_->topology, groups_.data());
    if (groups.size() != 1) {
      rankTerms_.clear();
      for (const RankGroup& group : groups) rankTerms_.push_back({rankSum(slots, group.slot, weights, nullptr)});
      return sum(rankTerms_, out);
    }
  }
  const bool perRank = recipe_->reduction.perRank;
  for (std::int32_t k = 0; k < static_cast<std::int32_t>(recipe_->topk); ++k) {
    if (perRank ? slots[k].leads == 0 : slots[k].rank < 0) continue;
    const std::byte* part = perRank ? rankSum(slots, k, weights, out) : rowOf(slots[k]);
    if (part != out) device::copyRow(part, {&out, 1}, recipe_->rowBytes, Store::kCached);
    out += recipe_->rowBytes;
  }
}

void Summer::presum(const std::int32_t* rows, const float* weights, std::byte* out, Store store) {
  const Readable& own = recipe_->members.front();
  std::size_t count = 0;
  for (std::size_t k = 0; k < recipe_->topk; ++k) {
    slotTerms_[count] = {own.rows + std::max(rows[k], 0) * own.stride, weights != nullptr ? weights[k] : 1.0F};
    count += rows[k] >= 0 ? 1 : 0;
  }
  sum({slotTerms_.data(), count}, out, store);
}

}  // namespace crossdock::exchange
