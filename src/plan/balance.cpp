#include "plan/balance.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <numeric>

#include "crossdock/error.hpp"
#include "crossdock/placement.hpp"

namespace crossdock {
namespace {

plan::Packing packingOf(std::span<const std::int64_t> descending, int ranks, const BalanceOptions& options) {
  const auto experts = static_cast<int>(descending.size());
  const int evenShare = (experts + ranks - 1) / ranks;
  if (!options.maxExpertsPerRank) return {descending, ranks, experts / ranks, evenShare};
  if (*options.maxExpertsPerRank < evenShare) {
    throw Error(
        ErrorCode::kInvalidArgument,
        fmt::format("maxExpertsPerRank is {}, which leaves no room for {} experts on {} ranks; give at least {}",
                    *options.maxExpertsPerRank, experts, ranks, evenShare));
  }
  // Leaving a rank empty never lowers the maximum.
  return {descending, ranks, experts < ranks ? 0 : 1, std::min(*options.maxExpertsPerRank, experts)};
}

/// The ranks with the most experts come first, as in Placement::blocks. Others go by their lowest expert.
Placement withRanksInOrder(std::vector<int> rankOf, int ranks) {
  const Placement found(rankOf, ranks);
  std::vector<int> order(ranks);
  std::iota(order.begin(), order.end(), 0);
  std::sort(order.begin(), order.end(), [&](int a, int b) {
    const std::span<const int> ofA = found.expertsOf(a);
    const std::span<const int> ofB = found.expertsOf(b);
    return ofA.size() != ofB.size() ? ofA.size() > ofB.size() : !ofA.empty() && ofA.front() < ofB.front();
  });
  for (int rank = 0; rank < ranks; ++rank) {
    for (const int expert : found.expertsOf(order[rank])) rankOf[expert] = rank;
  }
  return {std::move(rankOf), ranks};
}

Balanced rated(const Placement& placement, std::span<const std::int64_t> expertLoads) {
  const std::vector<std::int64_t> loads = placement.loadsOfRanks(expertLoads);
  return {placement, *std::max_element(loads.begin(), loads.end())};
}

}  // namespace

Balanced balance(std::span<const std::int64_t> expertLoads, int ranks, const BalanceOptions& options) {
  if (expertLoads.empty() || expertLoads.size() > Placement::kMaxExperts) {
    throw Error(ErrorCode::kInvalidArgument,
                fmt::format("expertLoads has {} elements; give one for each expert, from 1 to {}", expertLoads.size(),
                            Placement::kMaxExperts));
  }
  const auto experts = static_cast<int>(expertLoads.size());
  Balanced best = rated(Placement::blocks(experts, ranks), expertLoads);

  std::vector<int> byLoad(experts);
  std::iota(byLoad.begin(), byLoad.end(), 0);
  std::stable_sort(byLoad.begin(), byLoad.end(), [&](int a, int b) { return expertLoads[a] > expertLoads[b]; });
  std::vector<std::int64_t> descending(experts);
  std::transform(byLoad.begin(), byLoad.end(), descending.begin(), [&](int expert) { return expertLoads[expert]; });
  const plan::Packing packing = packingOf(descending, ranks, options);

  const std::int64_t bound = plan::boundOnMaxLoad(packing);
  std::vector<int> dealt = plan::dealGreedily(packing);
  plan::improveByTrades(packing, bound, dealt);
  const bool proven = plan::improveBySearch(packing, bound, dealt);

  std::vector<int> rankOf(experts);
  for (int place = 0; place < experts; ++place) rankOf[byLoad[place]] = dealt[place];
  const Balanced found = rated(withRanksInOrder(std::move(rankOf), ranks), expertLoads);
  if (found.maxLoad < best.maxLoad) best = found;
  best.lowerBound = proven ? best.maxLoad : bound;
  return best;
}

}  // namespace crossdock
