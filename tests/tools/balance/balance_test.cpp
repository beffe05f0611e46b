// balance() against brute force, against placements that are known to be perfect, and on skewed loads.

#include "plan/balance.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <limits>
#include <map>
#include <numeric>
#include <random>

#include "crossdock/placement.hpp"
#include "program.hpp"

namespace crossdock::tools {
namespace {

using Loads = std::vector<std::int64_t>;

/// Tries every assignment. Without a limit, each rank owns its default number of experts.
std::int64_t bestByBruteForce(const Loads& loads, int ranks, std::optional<int> limit) {
  Loads sums(ranks);
  std::vector<int> room(ranks);
  const auto experts = static_cast<int>(loads.size());
  for (int rank = 0; rank < ranks; ++rank) room[rank] = limit.value_or(experts / ranks + int{rank < experts % ranks});
  const std::function<std::int64_t(int)> from = [&](int expert) {
    if (expert == experts) return *std::max_element(sums.begin(), sums.end());
    std::int64_t best = std::numeric_limits<std::int64_t>::max();
    for (int rank = 0; rank < ranks; ++rank) {
      if (room[rank] == 0) continue;
      --room[rank];
      sums[rank] += loads[expert];
      best = std::min(best, from(expert + 1));
      sums[rank] -= loads[expert];
      ++room[rank];
    }
    return best;
  };
  return from(0);
}

/// balance(), with a check of all that it promises whatever the loads.
Balanced checkedBalance(const Loads& loads, int ranks, std::optional<int> limit = {}) {
  Balanced result = balance(loads, ranks, {limit});
  const Placement blocks = Placement::blocks(static_cast<int>(loads.size()), ranks);
  Loads sums(ranks);
  Loads sumsOfBlocks(ranks);
  for (int expert = 0; expert < std::ssize(loads); ++expert) {
    sums[result.placement.rankOf(expert)] += loads[expert];
    sumsOfBlocks[blocks.rankOf(expert)] += loads[expert];
  }
  EXPECT_EQ(result.placement.loadsOfRanks(loads), sums);
  EXPECT_EQ(result.maxLoad, *std::max_element(sums.begin(), sums.end()));
  EXPECT_LE(result.lowerBound, result.maxLoad);
  if (result.placement.digest() != blocks.digest()) {
    EXPECT_LT(result.maxLoad, *std::max_element(sumsOfBlocks.begin(), sumsOfBlocks.end()));
  }
  for (int rank = 0; rank < ranks; ++rank) {
    const std::int64_t owned = std::ssize(result.placement.expertsOf(rank));
    EXPECT_TRUE(limit ? owned <= *limit : owned == std::ssize(blocks.expertsOf(rank))) << "rank " << rank;
  }
  return result;
}

TEST(Balance, SmallCasesEqualBruteForceAndNoBoundPassesIt) {
  std::mt19937_64 random(1);
  int tightBounds = 0;
  for (int trial = 0; trial < 1500; ++trial) {
    const auto ranks = static_cast<int>(1 + random() % 4);
    const auto experts = static_cast<int>(1 + random() % (ranks == 4 ? 8 : 10));
    const int evenShare = (experts + ranks - 1) / ranks;
    const auto limit = trial % 2 == 0 ? std::nullopt : std::optional<int>(evenShare + random() % 3);
    Loads loads(experts);
    // Few distinct values make ties, and the shift makes a heavy tail.
    for (std::int64_t& load : loads) {
      load = random() % (trial % 3 == 0 ? 4 : 1000);
      load <<= random() % (trial % 5 + 1);
    }
    SCOPED_TRACE(fmt::format("{} on {} ranks, limit {}", fmt::join(loads, " "), ranks, limit.value_or(0)));

    const std::int64_t best = bestByBruteForce(loads, ranks, limit);
    const Balanced result = checkedBalance(loads, ranks, limit);
    ASSERT_EQ(result.maxLoad, best);
    ASSERT_EQ(result.gap(), 0);

    // Large cases have only this bound, which the search hides here.
    std::sort(loads.rbegin(), loads.rend());
    const int fewest = limit ? int{experts >= ranks} : experts / ranks;
    const std::int64_t bound =
        plan::boundOnMaxLoad({loads, ranks, fewest, std::min(limit.value_or(evenShare), experts)});
    ASSERT_LE(bound, best);
    tightBounds += int{bound == best};
  }
  EXPECT_GT(tightBounds, 1000);
}

TEST(Balance, ComesCloseToAHiddenPerfectPlacement) {
  constexpr std::int64_t kEach = 1'000'000;
  std::mt19937_64 random(2);
  for (const auto& [ranks, each] : {std::pair{8, 8}, {16, 4}, {64, 3}, {32, 8}, {4, 64}, {1024, 2}, {256, 8}}) {
    Loads loads;
    for (int rank = 0; rank < ranks; ++rank) {
      Loads cuts{0, kEach};
      while (std::ssize(cuts) <= each) cuts.push_back(random() % kEach);
      std::sort(cuts.begin(), cuts.end());
      for (int piece = 0; piece < each; ++piece) loads.push_back(cuts[piece + 1] - cuts[piece]);
    }
    std::sort(loads.begin(), loads.end());
    for (const std::optional<int> limit : {std::optional<int>(), {each + 1}, {ranks * each}}) {
      const Balanced result = checkedBalance(loads, ranks, limit);
      EXPECT_EQ(result.lowerBound, kEach);
      EXPECT_LE(result.maxLoad, kEach + kEach / 50) << ranks << " ranks of " << each << ", limit " << limit.value_or(0);
    }
  }
}

TEST(Balance, ProvesTwoExpertsOnEachOfAThousandRanksBest) {
  std::mt19937_64 random(3);
  Loads loads(2048);
  for (int expert = 0; expert < 2048; ++expert) loads[expert] = (expert < 1000 ? 6000 : 1000) + random() % 1000;
  const Balanced result = checkedBalance(loads, 1024);
  // With two each, it is best to pair the heaviest with the lightest, and so on inwards.
  std::sort(loads.begin(), loads.end());
  std::int64_t best = 0;
  for (int low = 0; low < 1024; ++low) best = std::max(best, loads[low] + loads[2047 - low]);
  EXPECT_EQ(result.maxLoad, best);
  EXPECT_EQ(result.lowerBound, best);
}

// Ranks compute their placements apart, perhaps with different builds, and must agree.
TEST(Balance, GivesTheSamePlacementOnEveryPlatform) {
  Loads loads(96);
  for (int expert = 0; expert < 96; ++expert) loads[expert] = 1'000'000 / (8 + expert * 37 % 64);
  EXPECT_EQ(checkedBalance(loads, 7).placement.digest(), 18023044069060992793U);
}

TEST(Balance, KeepsTheDefaultPlacementWhereNothingIsGained) {
  for (const std::int64_t load : {0, 5}) {
    const Balanced result = checkedBalance(Loads(130, load), 8, 130);
    EXPECT_EQ(result.placement.digest(), Placement::blocks(130, 8).digest());
    EXPECT_EQ(result.gap(), 0);
  }
}

TEST(Balance, NamesWhatIsWrong) {
  const auto refusal = [](const Loads& loads, int ranks, std::optional<int> limit = {}) {
    return errorOf([&] { static_cast<void>(balance(loads, ranks, {limit})); });
  };
  EXPECT_TRUE(contains(refusal({}, 2), "expertLoads has 0 elements"));
  EXPECT_TRUE(contains(refusal({1, -4}, 2), "-4 for expert 1"));
  EXPECT_TRUE(contains(refusal({1, std::numeric_limits<std::int64_t>::max()}, 2), "at most 2^53"));
  EXPECT_TRUE(contains(refusal({1, 2}, 0), "0 ranks"));
  EXPECT_TRUE(contains(refusal({1, 2, 3}, 2, 1), "maxExpertsPerRank is 1, which leaves no room"));
  EXPECT_EQ(refusal({Placement::kMaxTotalLoad - 1, 1}, Placement::kMaxRanks, std::numeric_limits<int>::max()), "");
}

TEST(Balance, IsWithinThreePercentOnEveryLayerAndDomainOfSkewedLoads) {
  std::mt19937_64 random(1);
  std::map<std::pair<std::string, int>, Loads> recorded;
  std::string table = "domain,layer,expert,count\n";
  for (const char* domain : {"code", "web"}) {
    for (int layer = 0; layer < 6; ++layer) {
      std::lognormal_distribution<double> load(10, 0.2 * (layer + 1));
      for (int expert = 0; expert < 64; ++expert) {
        const std::int64_t count = recorded[{domain, layer}].emplace_back(load(random));
        table += fmt::format("{},{},{},{}\n", domain, layer, expert, count);
      }
    }
  }
  const TempFile file(table);
  for (auto& [name, loads] : recorded) {
    const std::string command =
        fmt::format("balance {} --ranks 8 --domain {} --layer {} --json", file.path(), name.first, name.second);
    SCOPED_TRACE(command);
    const std::int64_t withEqual = checkedBalance(loads, 8).maxLoad;
    const std::int64_t withAny = checkedBalance(loads, 8, 64).maxLoad;
    EXPECT_EQ(run(command).number("/layers/0/max_load"), withEqual);
    EXPECT_EQ(run(command + " --max-experts-per-rank any").number("/layers/0/max_load"), withAny);

    // Some rank has at least the mean, and some rank has the heaviest expert, with seven others if numbers are equal.
    std::sort(loads.begin(), loads.end());
    const std::int64_t mean = std::accumulate(loads.begin(), loads.end(), std::int64_t{0}) / 8;
    EXPECT_LE(withAny * 100, std::max(mean, loads.back()) * 103);
    EXPECT_LE(withEqual * 100, std::max(mean, std::accumulate(loads.begin(), loads.begin() + 7, loads.back())) * 103);
  }
}

}  // namespace
}  // namespace crossdock::tools
