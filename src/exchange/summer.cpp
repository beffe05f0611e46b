#include "exchange/summer.hpp"

#include <algorithm>

#include "base/codec.hpp"

namespace crossdock::exchange {

using device::Store;
using device::Term;
using plan::RankGroup;
using plan::Slot;

// Two identities save work here. A sum of one rounded sum is that sum, to any later sum. And a sum of rounded sums is
// never -0, so rounding it again as the only term of a result changes no bit either.

void Summer::prepare(const Recipe& recipe, std::size_t biases) {
  recipe_ = &recipe;
  // Lists are built by writing each candidate and keeping some, since which slots belong is too random to branch on.
  terms_.resize(biases + recipe.topk + 1);
  nodeTerms_.resize(recipe.topk + 1);
  groups_.resize(2 * recipe.topk);
  if (!recipe.reduction.perNode) return;
  const auto rows = std::min<std::int64_t>(static_cast<std::int64_t>(recipe.topk), recipe.topology->nodes());
  const auto cols = static_cast<std::int64_t>(base::roundUp<std::size_t>(recipe.rowBytes, 64));
  if (nodeSums_.rows < rows || nodeSums_.cols < cols) {
    nodeSums_ = Tensor::empty(DType::kUInt8, std::max(rows, nodeSums_.rows), std::max(cols, nodeSums_.cols));
  }
}

void Summer::sum(const Term* first, const Term* last, std::byte* out, Store store) const {
  device::sumRows(recipe_->dtype, {first, last}, out, recipe_->cols, store);
}

void Summer::writePart(Term* first, const Term* last, std::byte* out) const {
  if (last - first == 1 && first->group == 0)
    return device::copyRow(first->row, {&out, 1}, recipe_->rowBytes, Store::kCached);
  if (first != last && first->group == last - first) first->group = 0;
  sum(first, last, out, Store::kCached);
}

Term* Summer::appendRank(const Token& token, std::int32_t first, Term* out) const {
  const Slot& leader = token.slots[first];
  if (leader.member < 0 || recipe_->members[leader.member].summed) {
    *out = {leader.member < 0 ? token.parts[first] : rowOf(leader)};
    return out + 1;
  }
  const Readable& member = recipe_->members[leader.member];
  std::uint32_t count = 0;
  for (std::size_t k = 0; k < recipe_->topk; ++k) {
    const std::uint32_t here = token.slots[k].rank == leader.rank ? 1 : 0;
    out[count] = {member.rows + member.stride * here * token.slots[k].row, token.weightOf(k)};
    count += here;
  }
  out->group = count;
  return out + count;
}

Term* Summer::appendRanks(const Token& token, std::span<const RankGroup> groups, Term* out) const {
  for (const RankGroup& group : groups) out = appendRank(token, group.slot, out);
  return out;
}

std::span<const RankGroup> Summer::groupsOf(const Token& token) {
  return plan::orderGroups({token.slots, recipe_->topk}, recipe_->reduction, *recipe_->topology, groups_.data());
}

void Summer::total(const Token& token, std::span<const Tensor> biases, std::int64_t index, std::byte* out,
                   Store store) {
  Term* last = terms_.data();
  for (const Tensor& bias : biases) *last++ = {bias.row(index)};
  if (!recipe_->reduction.perRank) {
    for (std::size_t k = 0; k < recipe_->topk; ++k) {
      const Slot& slot = token.slots[k];
      if (slot.rank >= 0) *last++ = {slot.member < 0 ? token.parts[k] : rowOf(slot), token.weightOf(k)};
    }
    return sum(terms_.data(), last, out, store);
  }

  std::int64_t nodeSums = 0;
  for (std::span<const RankGroup> groups = groupsOf(token); !groups.empty();) {
    std::size_t size = 1;
    while (size < groups.size() && groups[size].nodeKey == groups.front().nodeKey) ++size;
    const bool alone = last == terms_.data() && size == groups.size();
    if (recipe_->nodeParts && token.slots[groups.front().slot].member < 0) {
      *last++ = {token.parts[groups.front().slot]};
    } else if (!recipe_->reduction.perNode || size == 1 || alone) {
      last = appendRanks(token, groups.first(size), last);
    } else {
      std::byte* nodeSum = nodeSums_.row(nodeSums++);
      sum(nodeTerms_.data(), appendRanks(token, groups.first(size), nodeTerms_.data()), nodeSum, Store::kCached);
      *last++ = {nodeSum};
    }
    groups = groups.subspan(size);
  }
  sum(terms_.data(), last, out, store);
}

std::size_t Summer::countParts(const Slot* slots) const {
  if (recipe_->nodeParts) return 1;
  return std::count_if(slots, slots + recipe_->topk, [this](const Slot& slot) {
    return recipe_->reduction.perRank ? slot.leads != 0 : slot.rank >= 0;
  });
}

void Summer::writeParts(const Token& token, std::byte* out) {
  Term* const first = terms_.data();
  if (recipe_->nodeParts) return writePart(first, appendRanks(token, groupsOf(token), first), out);
  const bool perRank = recipe_->reduction.perRank;
  for (std::int32_t k = 0; k < static_cast<std::int32_t>(recipe_->topk); ++k) {
    if (perRank ? token.slots[k].leads == 0 : token.slots[k].rank < 0) continue;
    *first = {rowOf(token.slots[k])};
    writePart(first, perRank ? appendRank(token, k, first) : first + 1, out);
    out += recipe_->rowBytes;
  }
}

void Summer::presum(const std::int32_t* rows, const float* weights, std::byte* out, Store store) {
  const Readable& own = recipe_->members.front();
  Term* last = terms_.data();
  for (std::size_t k = 0; k < recipe_->topk; ++k) {
    const std::int32_t absent = rows[k] >> 31;
    *last = {own.rows + (rows[k] & ~absent) * own.stride, weights != nullptr ? weights[k] : 1.0F};
    last += 1 + absent;
  }
  sum(terms_.data(), last, out, store);
}

}  // namespace crossdock::exchange
