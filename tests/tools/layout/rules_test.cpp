// The layout rules and the traffic, against plain versions that deal out every rank, layer and selection.

#include <algorithm>
#include <bit>
#include <map>
#include <set>

#include "recipes/layout/rules.hpp"
#include "recipes/layout/traffic.hpp"
#include "support.hpp"

namespace crossdock::tools {
namespace {

using enum LayoutField;
using Job = std::map<LayoutField, std::int64_t>;

Sizes sizesOf(const Job& job) {
  ParallelLayout layout;
  for (const auto& [field, number] : job) layout[field] = FieldValue::count(number, "test");
  return Sizes(layout);
}

/// Deals `count` things to `hands` in turn. Returns what each got, or 0 unless all got the same.
std::int64_t deal(std::int64_t count, std::int64_t hands) {
  if (count <= 0 || hands <= 0) return 0;
  std::vector<std::int64_t> got(static_cast<std::size_t>(hands));
  for (std::size_t thing = 0; thing < static_cast<std::size_t>(count); ++thing) ++got[thing % got.size()];
  return got.front() == got.back() ? got.front() : 0;
}

bool canRun(Job j) {
  const std::int64_t stage = deal(j[kWorld], j[kPp]);
  const std::int64_t dp = deal(deal(stage, j[kTp]), j[kCp]);
  const std::int64_t expertDp = deal(deal(stage, j[kEtp]), j[kEp]);

  std::vector<std::int64_t> stages;
  std::int64_t layers = j[kLayers];
  for (const LayoutField end : {kFirstStageLayers, kLastStageLayers}) {
    if (j[end] > 0 && j[kPp] > 1) layers -= stages.emplace_back(j[end]);
  }
  const std::int64_t even = j[kPp] - std::ssize(stages);
  if (even == 0 && layers != 0) return false;
  if (even > 0) stages.push_back(deal(layers, even));
  const bool layersFit = std::all_of(stages.begin(), stages.end(), [&](std::int64_t n) { return deal(n, j[kVp]) > 0; });

  return expertDp > 0 && deal(deal(j[kGbs], dp), j[kMbs]) > 0 && deal(j[kExperts], j[kEp]) > 0 &&
         deal(j[kHeads], j[kTp]) > 0 && (j[kCp] == 1 || deal(deal(j[kSequenceLength], j[kCp]), 2) > 0) && layersFit &&
         (j[kVp] == 1 || j[kPp] > 1) && (j[kTp] == 1 || j[kSequenceParallel] == 1) &&
         deal(j[kEp] * j[kEtp], j[kRanksPerDomain]) > 0 && j[kRanksPerDomain] <= j[kDomainSize];
}

Job randomJob(std::mt19937& random) {
  const auto pick = [&](const std::vector<int>& choices) { return choices[random() % choices.size()]; };
  Job job{{kWorld, pick({8, 12, 16, 24, 48, 48, 96})},
          {kTp, pick({1, 1, 2, 3})},
          {kPp, pick({1, 2, 2, 3, 4})},
          {kVp, pick({1, 1, 1, 2, 3})},
          {kCp, pick({1, 1, 2, 3})},
          {kEp, pick({1, 2, 4, 6})},
          {kEtp, pick({1, 1, 2})},
          {kGbs, pick({48, 96, 96, 100})},
          {kMbs, pick({1, 1, 2, 3})},
          {kExperts, pick({8, 12, 24})},
          {kHeads, pick({6, 8, 12})},
          {kSequenceLength, pick({12, 18, 24})},
          {kLayers, pick({12, 14, 24})},
          {kSequenceParallel, pick({0, 1, 1})},
          {kRanksPerDomain, pick({1, 1, 2, 4})},
          {kDomainSize, pick({2, 8, 8})}};
  if (job[kPp] > 1 && random() % 4 == 0) job[kFirstStageLayers] = pick({2, 6});
  if (job[kPp] > 1 && random() % 4 == 0) job[kLastStageLayers] = pick({4, 6});
  return job;
}

TEST(LayoutRules, AgreeWithDealingEverythingOut) {
  std::mt19937 random(1);
  int valid = 0;
  for (int trial = 0; trial < 4000; ++trial) {
    const Job job = randomJob(random);
    const Sizes sizes = sizesOf(job);
    const LayoutCheck check = checkLayout(sizes);
    ASSERT_EQ(check.broken.empty(), canRun(job)) << "trial " << trial;
    ASSERT_TRUE(check.skipped.empty());
    if (!check.broken.empty()) continue;
    ++valid;
    EXPECT_EQ(sizes.dp() * job.at(kTp) * job.at(kPp) * job.at(kCp), job.at(kWorld));
    EXPECT_EQ(sizes.expertDp() * job.at(kEtp) * job.at(kEp) * job.at(kPp), job.at(kWorld));
  }
  EXPECT_GT(valid, 200);
}

bool oneChangeMends(const Job& job) {
  for (const LayoutField field : {kTp, kPp, kVp, kCp, kEp, kEtp, kMbs, kRanksPerDomain}) {
    for (std::int64_t number = 1; number <= 24; ++number) {
      Job changed = job;
      changed[field] = number;
      if (canRun(changed)) return true;
    }
  }
  return false;
}

TEST(LayoutRules, SuggestionsRunAndNoneIsNearer) {
  std::mt19937 random(2);
  for (int trial = 0; trial < 120; ++trial) {
    SCOPED_TRACE(trial);
    const Job job = randomJob(random);
    const std::vector<LayoutChanges> nearest = nearestLayouts(sizesOf(job));
    ASSERT_EQ(nearest.empty(), canRun(job));
    for (const LayoutChanges& changes : nearest) {
      Job changed = job;
      for (const auto& [field, number] : changes) changed[field] = number;
      EXPECT_TRUE(canRun(changed));
    }
    EXPECT_FALSE(!nearest.empty() && nearest.front().size() > 1 && oneChangeMends(job));
  }
}

/// The mean over every source rank and every selection that the groups allow, which are sets of bits.
Destinations countRows(Job j) {
  const auto groupsOf = [&](unsigned experts) {
    unsigned groups = 0;
    for (int e = 0; e < j[kExperts]; ++e) groups |= (experts >> e & 1U) << (e / (j[kExperts] / j[kGroups]));
    return groups;
  };
  std::vector<unsigned> selections;
  for (unsigned groups = 0; groups < 1U << j[kGroups]; ++groups) {
    if (std::popcount(groups) != j[kChosenGroups]) continue;
    for (unsigned experts = 0; experts < 1U << j[kExperts]; ++experts) {
      if (std::popcount(experts) == j[kTopk] && (groupsOf(experts) & ~groups) == 0) selections.push_back(experts);
    }
  }
  const std::int64_t perNode = j[kGpusPerNode];
  const std::int64_t etp = j[kEtp];
  const std::int64_t size = j[kEp] * etp;
  const std::int64_t perRank = j[kExperts] / j[kEp];
  const double weight = 1 / static_cast<double>(j[kWorld] * std::ssize(selections));
  Destinations rows;
  for (std::int64_t source = 0; source < j[kWorld]; ++source) {
    for (const unsigned experts : selections) {
      std::set<std::int64_t> otherNodes;
      for (unsigned left = experts; left != 0; left &= left - 1) {
        for (std::int64_t shard = 0; shard < etp; ++shard) {
          const std::int64_t owner = source / size * size + std::countr_zero(left) / perRank * etp + shard;
          const bool remote = owner / perNode != source / perNode;
          (owner == source ? rows.ownRank : remote ? rows.betweenNodes : rows.insideNode) += weight;
          if (remote && otherNodes.insert(owner / perNode).second) rows.betweenNodesOnce += weight;
        }
      }
    }
  }
  return rows;
}

TEST(Traffic, AgreesWithCountingEveryRow) {
  // World, GPUs per node, EP, ETP, groups and chosen groups, for top-3 of 12 experts.
  for (const auto& n : std::vector<std::vector<int>>{{4, 8, 4, 1, 1, 1},
                                                     {12, 4, 12, 1, 1, 1},
                                                     {18, 4, 6, 1, 1, 1},
                                                     {12, 3, 6, 2, 4, 2},
                                                     {12, 5, 12, 1, 3, 2},
                                                     {8, 1, 4, 1, 2, 1},
                                                     {12, 2, 12, 1, 2, 1},
                                                     {3, 2, 1, 1, 1, 1}}) {
    const Job job{{kWorld, n[0]},        {kGpusPerNode, n[1]}, {kEp, n[2]}, {kEtp, n[3]}, {kGroups, n[4]},
                  {kChosenGroups, n[5]}, {kExperts, 12},       {kTopk, 3},  {kHidden, 64}};
    SCOPED_TRACE(::testing::PrintToString(n));
    const Destinations estimate = estimateTraffic(sizesOf(job)).value().rowsPerToken;
    const Destinations count = countRows(job);
    EXPECT_NEAR(estimate.ownRank, count.ownRank, 1e-9);
    EXPECT_NEAR(estimate.insideNode, count.insideNode, 1e-9);
    EXPECT_NEAR(estimate.betweenNodes, count.betweenNodes, 1e-9);
    EXPECT_NEAR(estimate.betweenNodesOnce, count.betweenNodesOnce, 1e-9);
  }
}

TEST(LayoutRules, EachCatchesItsFaultPassesItsTwinAndIsInTheManual) {
  struct Case {
    std::string rule, common, broken, healthy;
  };
  const std::string rpd = "NUM_OF_HYBRID_EP_RANKS_PER_NVLINK_DOMAIN=";
  const std::vector<Case> cases{
      {"dense_grid", "--etp 1 --cp 2 --tp", "3", "4"},
      {"expert_grid", "--tp 4 --ep", "8", "4"},
      {"batch", "--micro-batch-size 2 --global-batch-size", "48", "64"},
      {"domain", "--ep 8", rpd + "3", rpd + "4"},
      {"domain_size", "--ep 16 " + rpd + "16", "USE_MNNVL=0", "NVLINK_DOMAIN_SIZE=72"},
      {"experts", "--ep 8 --num-experts", "12", "24"},
      {"topk", "--num-experts 4 --moe-router-topk", "5", "4"},
      {"expert_groups", "--num-experts 8 --moe-router-num-groups", "3", "4"},
      {"chosen_groups", "--moe-router-num-groups 4 --moe-router-group-topk", "5", "4"},
      {"heads", "--tp 4 --num-attention-heads", "6", "8"},
      {"query_groups", "--tp 4 --num-attention-heads 24 --group-query-attention --num-query-groups", "6", "2"},
      {"deepep", "--moe-enable-deepep --moe-token-dispatcher-type", "alltoall", "flex"},
      {"pipeline_options", "--pp 2 --num-layers 7 --account-for-loss-in-pipeline-split",
       "--pipeline-model-parallel-layout Et*4|t*3L", ""},
      {"sequence", "--cp 4 --seq-length", "12", "16"},
      {"sequence_parallel", "--tp 2 --num-experts 8", "", "--sequence-parallel"},
      {"layers", "--pp 8 --num-layers 61", "",
       "--decoder-first-pipeline-num-layers 7 --decoder-last-pipeline-num-layers 6"},
      {"virtual_pipeline", "--num-virtual-stages-per-pipeline-rank 2", "", "--pp 2"},
      {"virtual_stages", "--pp 2 --num-layers 12 --num-layers-per-virtual-pipeline-stage", "4", "3"},
      {"pipeline_stages", "--pp 2 --pipeline-model-parallel-layout", "Et|t|tL", "Et*3|(tt|)*2,mL"},
      {"pipeline_layers", "--pp 2 --pipeline-model-parallel-layout Et*3|(t*2|)*2,mL --num-layers", "8", "7"},
  };
  EXPECT_EQ(cases.size() + 2, layoutRules().size());  // Two are NeMo-RL's, and have no flags.
  for (const Case& one : cases) {
    SCOPED_TRACE(one.rule);
    const Ended broken = run("layout --json --world 16 -- " + one.common + " " + one.broken);
    EXPECT_EQ(broken.exit, 1) << broken.err;
    EXPECT_EQ(broken.at("/problems/0/rule"), one.rule);
    EXPECT_EQ(occurrences(broken.at("/problems"), "message"), 1);
    const Ended healthy = run("layout --json --world 16 -- " + one.common + " " + one.healthy);
    EXPECT_EQ(healthy.exit, 0) << healthy.out;
    EXPECT_TRUE(contains(healthy.at("/passed"), '"' + one.rule + '"'));
    EXPECT_TRUE(contains(sourceFile("docs/layouts.md"), "| `" + one.rule + "` |"));
  }
}

}  // namespace
}  // namespace crossdock::tools
