#include "crossdock/placement.hpp"

#include <fmt/core.h>
#define XXH_INLINE_ALL
#include <xxhash.h>

#include <algorithm>
#include <functional>
#include <numeric>
#include <queue>

#include "crossdock/error.hpp"

namespace crossdock {
namespace {

void checkSizes(std::int64_t experts, int ranks) {
  if (experts < 1 || experts > Placement::kMaxExperts) {
    throw Error(ErrorCode::kInvalidArgument,
                fmt::format("numExperts is {}; give the model's number of experts, from 1 to {}", experts,
                            Placement::kMaxExperts));
  }
  if (ranks < 1 || ranks > Placement::kMaxRanks) {
    throw Error(ErrorCode::kInvalidArgument,
                fmt::format("a placement has {} ranks; give from 1 to {}", ranks, Placement::kMaxRanks));
  }
}

}  // namespace

Placement::Placement(std::vector<int> rankOfExpert, int ranks) {
  checkSizes(static_cast<std::int64_t>(rankOfExpert.size()), ranks);
  const auto experts = static_cast<int>(rankOfExpert.size());
  auto tables = std::make_shared<Tables>();
  tables->first.assign(ranks + 1, 0);
  tables->localIndexOf.resize(experts);
  for (int expert = 0; expert < experts; ++expert) {
    const int rank = rankOfExpert[expert];
    if (rank < 0 || rank >= ranks) {
      throw Error(
          ErrorCode::kInvalidArgument,
          fmt::format("the placement puts expert {} on rank {}; use a rank from 0 to {}", expert, rank, ranks - 1));
    }
    tables->localIndexOf[expert] = tables->first[rank + 1]++;
  }
  std::partial_sum(tables->first.begin(), tables->first.end(), tables->first.begin());
  tables->byRank.resize(experts);
  for (int expert = 0; expert < experts; ++expert) {
    tables->byRank[tables->first[rankOfExpert[expert]] + tables->localIndexOf[expert]] = expert;
  }
  tables->digest = XXH64(rankOfExpert.data(), rankOfExpert.size() * sizeof(int), ranks);
  tables->rankOf = std::move(rankOfExpert);
  tables_ = std::move(tables);
}

Placement Placement::blocks(int experts, int ranks) {
  checkSizes(experts, ranks);
  std::vector<int> rankOf;
  rankOf.reserve(experts);
  for (int rank = 0; rank < ranks; ++rank) {
    rankOf.insert(rankOf.end(), experts / ranks + (rank < experts % ranks ? 1 : 0), rank);
  }
  return {std::move(rankOf), ranks};
}

Placement Placement::among(std::span<const int> survivors) const {
  if (survivors.empty() || survivors.front() < 0 || survivors.back() >= ranks() ||
      std::adjacent_find(survivors.begin(), survivors.end(), std::greater_equal<>()) != survivors.end()) {
    throw Error(ErrorCode::kInvalidArgument,
                fmt::format("survivors must be one or more distinct ranks from 0 to {}, ascending", ranks() - 1));
  }
  using Load = std::pair<std::size_t, int>;  // Experts, new rank.
  std::priority_queue<Load, std::vector<Load>, std::greater<>> lightest;
  std::vector<int> rankOfExpert(experts(), -1);
  const auto size = static_cast<int>(survivors.size());
  for (int rank = 0; rank < size; ++rank) {
    for (const int expert : expertsOf(survivors[rank])) rankOfExpert[expert] = rank;
    lightest.emplace(expertsOf(survivors[rank]).size(), rank);
  }
  for (int& owner : rankOfExpert) {
    if (owner >= 0) continue;
    const Load load = lightest.top();
    lightest.pop();
    lightest.emplace(load.first + 1, load.second);
    owner = load.second;
  }
  return {std::move(rankOfExpert), size};
}

std::vector<std::int64_t> Placement::loadsOfRanks(std::span<const std::int64_t> expertLoads) const {
  if (std::ssize(expertLoads) != experts()) {
    throw Error(ErrorCode::kInvalidArgument,
                fmt::format("expertLoads has {} elements; give one for each of the placement's {} experts",
                            expertLoads.size(), experts()));
  }
  std::vector<std::int64_t> loads(ranks());
  std::int64_t total = 0;
  for (int expert = 0; expert < experts(); ++expert) {
    const std::int64_t load = expertLoads[expert];
    if (load < 0 || load > kMaxTotalLoad - total) {
      throw Error(
          ErrorCode::kInvalidArgument,
          fmt::format("expertLoads has {} for expert {}; give counts from 0 up that total at most 2^53", load, expert));
    }
    total += load;
    loads[rankOf(expert)] += load;
  }
  return loads;
}

}  // namespace crossdock
