#include <algorithm>
#include <map>
#include <utility>

#include "support/reference.hpp"
#include "support/values.hpp"

namespace crossdock::test {
namespace {

/// A row, or a sum of rows, on its way into a larger sum.
struct Term {
  std::vector<float> values;
  int group = 0;  ///< Its rank, or the lowest rank of its node.
  int lastSlot = 0;
};

std::vector<float> roundedSum(const std::vector<Term>& terms, const Tensor& like) {
  std::vector<float> sum(like.cols, 0.0F);
  for (const Term& term : terms) {
    for (std::size_t col = 0; col < sum.size(); ++col) sum[col] += term.values[col];
  }
  const Tensor rounded = Tensor::empty(like.dtype, 1, like.cols);
  setRow(rounded, 0, sum);
  return scaledRow(rounded, 0, 1);
}

/// One term per group, in `order`. Inside a group the terms keep the order they came in.
std::vector<Term> sumGroups(std::vector<Term> terms, GroupOrder order, const Tensor& like) {
  std::map<int, std::vector<Term>> groups;
  for (Term& term : terms) groups[term.group].push_back(std::move(term));
  std::map<int, Term> sums;
  for (const auto& [group, members] : groups) {
    int lastSlot = 0;
    for (const Term& member : members) lastSlot = std::max(lastSlot, member.lastSlot);
    sums[order == GroupOrder::kAscending ? group : lastSlot] = {roundedSum(members, like), group, lastSlot};
  }
  terms.clear();
  for (auto& [place, sum] : sums) terms.push_back(std::move(sum));
  return terms;
}

bool contains(const std::vector<int>& ranks, int rank) { return std::count(ranks.begin(), ranks.end(), rank) > 0; }

}  // namespace

std::vector<float> Reference::sumToken(int rank, int token, const PerRank& rows, const CombineOptions& options,
                                       const std::vector<int>& lost) const {
  const bool rowPerRank = spec_.layout == Layout::kRank;
  std::vector<Term> terms;
  for (int slot = 0; slot < topk(); ++slot) {
    const int owner = ownerOf(rank, token, slot);
    if (owner < 0 || contains(lost, owner)) continue;
    if (rowPerRank) std::erase_if(terms, [&](const Term& term) { return term.group == owner; });
    const float weight = options.weights ? valueAt(*options.weights, token, slot) : 1.0F;
    terms.push_back({scaledRow(rows[owner], idAt(rowOfSlot_[rank], token, slot), weight), owner, slot});
  }
  const Reduction& reduction = options.reduction;
  if (reduction.perRank || rowPerRank) terms = sumGroups(std::move(terms), reduction.order, rows[rank]);
  if (reduction.perNode) {
    const std::vector<int>& nodes = spec_.nodeOfRank;
    for (Term& term : terms) term.group = std::find(nodes.begin(), nodes.end(), nodes[term.group]) - nodes.begin();
    terms = sumGroups(std::move(terms), reduction.order, rows[rank]);
  }
  for (int bias = 0; bias < std::ssize(options.biases); ++bias) {
    terms.insert(terms.begin() + bias, {scaledRow(options.biases[bias], token, 1.0F)});
  }
  return roundedSum(terms, rows[rank]);
}

Tensor Reference::combine(int rank, const PerRank& rows, const CombineOptions& options,
                          const std::vector<int>& lost) const {
  Tensor out = Tensor::empty(rows[rank].dtype, ids_[rank].rows, rows[rank].cols);
  for (int token = 0; token < out.rows; ++token) setRow(out, token, sumToken(rank, token, rows, options, lost));
  return out;
}

Tensor Reference::slotValues(int rank, const PerRank& rowValues, const std::vector<int>& lost) const {
  Tensor out = zeros(DType::kFP32, ids_[rank].rows, topk());
  for (int token = 0; token < out.rows; ++token) {
    for (int slot = 0; slot < topk(); ++slot) {
      const int owner = ownerOf(rank, token, slot);
      if (owner < 0 || contains(lost, owner)) continue;
      out.row<float>(token)[slot] =
          valueAt(rowValues[owner], idAt(rowOfSlot_[rank], token, slot), spec_.layout == Layout::kRank ? slot : 0);
    }
  }
  return out;
}

}  // namespace crossdock::test
