#include "measure/workload/reference.hpp"

#include <algorithm>
#include <utility>

#include "measure/workload/scalars.hpp"

namespace crossdock::tools {

Reference::Reference(const Workload& workload, StandIn standIn, Placement placement, std::vector<int> nodeOfRank)
    : workload_(workload), standIn_(standIn), placement_(std::move(placement)), nodeOfRank_(std::move(nodeOfRank)) {}

std::vector<float> Reference::combined(std::span<const float> x, const Choice& choice) const {
  const Reduction& reduction = workload_.reduction;
  std::vector<Term> terms = termsOf(choice);
  if (reduction.perRank || workload_.layout == Layout::kRank) {
    const auto key = [&](const Term& term) {
      return std::pair(reduction.perNode ? nodeOfRank_[term.rank] : 0, term.rank);
    };
    std::stable_sort(terms.begin(), terms.end(), [&](const Term& a, const Term& b) { return key(a) < key(b); });
  }
  return sum(x, terms, int{reduction.perRank} + int{reduction.perNode});
}

std::vector<Reference::Term> Reference::termsOf(const Choice& choice) const {
  std::vector<Term> terms;
  for (std::size_t slot = 0; slot < choice.ids.size(); ++slot) {
    const int expert = choice.ids[slot];
    if (expert < 0) continue;
    const int rank = placement_.rankOf(expert);
    Term term{rank, standIn_ == StandIn::kIdentity ? 1 : gainOf(expert, workload_.experts), choice.weights[slot]};
    if (standIn_ == StandIn::kWeighting) term = {rank, term.gain * term.weight, 1};

    if (workload_.layout == Layout::kRank) {
      term.weight = 1;
      const auto earlier = std::find_if(terms.begin(), terms.end(), [&](const Term& t) { return t.rank == rank; });
      if (earlier != terms.end()) {
        if (standIn_ == StandIn::kWeighting) earlier->gain += term.gain;
        continue;
      }
    }
    terms.push_back(term);
  }
  return terms;
}

std::vector<float> Reference::sum(std::span<const float> x, std::span<const Term> terms, int levels) const {
  const auto groupOf = [&](const Term& term) { return levels == 2 ? nodeOfRank_[term.rank] : term.rank; };
  std::vector<float> total(x.size());
  std::vector<float> part(x.size());
  while (!terms.empty()) {
    const Term& first = terms.front();
    std::size_t taken = 1;
    if (levels > 0) {
      while (taken < terms.size() && groupOf(terms[taken]) == groupOf(first)) ++taken;
      part = sum(x, terms.first(taken), levels - 1);
    } else {
      for (std::size_t i = 0; i < x.size(); ++i) part[i] = x[i] * first.gain;
      roundRow(workload_.combineType(), part);
      for (float& value : part) value *= first.weight;
    }
    for (std::size_t i = 0; i < x.size(); ++i) total[i] += part[i];
    terms = terms.subspan(taken);
  }
  roundRow(workload_.combineType(), total);
  return total;
}

}  // namespace crossdock::tools
