#include <algorithm>
#include <cmath>
#include <cstring>
#include <numeric>
#include <set>

#include "measure/workload/reference.hpp"
#include "measure/workload/scalars.hpp"
#include "measure/workload/tokens.hpp"
#include "program.hpp"

namespace crossdock::tools {
namespace {

/// How many of `tokens` tokens choose each expert. Fails the test if one chooses an expert twice.
std::vector<double> loadsOf(const Routing& routing, int experts, int topk, int tokens) {
  const Router router(routing, experts, topk, 1);
  std::vector<double> loads(experts);
  for (int token = 0; token < tokens; ++token) {
    const Choice choice = router.choose(token);
    EXPECT_EQ(std::set(choice.ids.begin(), choice.ids.end()).size(), topk);
    EXPECT_EQ(choice.weights.size(), topk);
    for (const int expert : choice.ids) ++loads.at(expert);
  }
  return loads;
}

Routing byLoads(std::vector<double> loads) {
  auto file = std::make_shared<RoutingFile>();
  file->loads = std::move(loads);
  return {.file = file};
}

float rounded(DType dtype, float value) {
  roundRow(dtype, {&value, 1});
  return value;
}

TEST(Random, FunctionsAgreeWithTheStandardOnes) {
  for (int step = -300; step <= 300; ++step) {
    const double x = step * 0.0777;
    EXPECT_NEAR(portableExp(x) / std::exp(x), 1, 1e-13);
    EXPECT_NEAR(portableLog(std::exp(x)), x, 1e-13);
  }
}

TEST(Random, TheTableIsStandardNormal) {
  const auto table = normalTable();
  const auto size = static_cast<double>(table.size());
  EXPECT_NEAR(std::accumulate(table.begin(), table.end(), 0.0) / size, 0, 0.02);
  EXPECT_NEAR(std::inner_product(table.begin(), table.end(), table.begin(), 0.0) / size, 1, 0.02);
  EXPECT_NEAR(std::count_if(table.begin(), table.end(), [](float x) { return x > 2; }) / size, 0.0228, 0.003);
}

TEST(Scalars, EveryValueSurvivesAndEveryTieGoesToEven) {
  struct Format {
    DType dtype;
    std::uint16_t highestCode;
    float smallest, highest;
  };
  for (const Format format :
       {Format{DType::kBF16, 0x7f7f, 0x1p-133F, 0x1.fep127F}, Format{DType::kFP16, 0x7bff, 0x1p-24F, 65504},
        Format{DType::kFP8E4M3, 0x7e, 0x1p-9F, 448}}) {
    const auto valueOf = [&](std::uint16_t code) {
      float value = 0;
      decodeRow(format.dtype, reinterpret_cast<const std::byte*>(&code), {&value, 1});
      return value;
    };
    EXPECT_EQ(valueOf(1), format.smallest);
    EXPECT_EQ(valueOf(format.highestCode), format.highest);
    for (std::uint16_t code = 0; code < format.highestCode; ++code) {
      const float low = valueOf(code);
      const float high = valueOf(code + 1);
      const float tie = low + (high - low) / 2;
      ASSERT_EQ(rounded(format.dtype, -high), -high);
      ASSERT_EQ(rounded(format.dtype, tie), code % 2 == 0 ? low : high);
      ASSERT_EQ(rounded(format.dtype, std::nextafter(tie, low)), low);
      ASSERT_EQ(rounded(format.dtype, std::nextafter(tie, high)), high);
    }
    EXPECT_TRUE(std::isnan(rounded(format.dtype, NAN)));
  }
  EXPECT_EQ(rounded(DType::kFP16, 65520), INFINITY);
}

TEST(RoutingRule, ScoresRenormalisesAndScales) {
  const std::vector<double> logits{0, std::log(3), std::log(4)};
  const auto weights = [&](const RoutingRule& rule) { return applyRule(rule, logits, {}, 2).weights; };
  EXPECT_EQ(applyRule({}, logits, {}, 2).ids, (std::vector{2, 1}));
  EXPECT_EQ(weights({.renormalise = false}), (std::vector{0.5F, 0.375F}));
  EXPECT_EQ(weights({.scale = 7}), (std::vector{4.0F, 3.0F}));
  EXPECT_EQ(weights({.scoring = Scoring::kSigmoid, .renormalise = false}), (std::vector{0.8F, 0.75F}));
  EXPECT_FLOAT_EQ(weights({.scoring = Scoring::kSqrtSoftplus, .renormalise = false})[0], std::sqrt(std::log(5.0F)));
}

TEST(RoutingRule, TheBiasSwaysTheChoiceButNotTheWeight) {
  const Choice choice =
      applyRule({.scoring = Scoring::kSigmoid, .renormalise = false}, std::vector{0.0, 3.0}, std::vector{1.0, 0.0}, 1);
  EXPECT_EQ(choice.ids, std::vector{0});
  EXPECT_EQ(choice.weights, std::vector{0.5F});
}

TEST(RoutingRule, AGroupCountsForItsBestFewTogether) {
  const std::vector<double> logits{9, -9, -9, 1, 2, -9};
  EXPECT_EQ(applyRule({.scoring = Scoring::kSigmoid, .groups = 2}, logits, {}, 2).ids, (std::vector{4, 3}));

  const Router deepSeek({.rule = findModel("DeepSeek-V3").rule}, 256, 8, 1);
  for (int token = 0; token < 200; ++token) {
    const Choice choice = deepSeek.choose(token);
    std::set<int> groups;
    for (const int expert : choice.ids) groups.insert(expert / 32);
    EXPECT_LE(groups.size(), 4);
    EXPECT_NEAR(std::accumulate(choice.weights.begin(), choice.weights.end(), 0.0), 2.5, 1e-6);
  }
}

TEST(Router, UniformIsEvenAndSkewedIsNot) {
  for (const std::optional<RoutingRule>& rule : {std::optional<RoutingRule>(), {findModel("Kimi-K2").rule}}) {
    constexpr double kMean = 4000.0 * 4 / 32;
    for (const double load : loadsOf({.rule = rule}, 32, 4, 4000)) EXPECT_NEAR(load / kMean, 1, 0.3);
    const std::vector<double> skewed = loadsOf({.rule = rule, .skewed = true}, 32, 4, 4000);
    EXPECT_GT(skewed.front(), 2.5 * kMean);
    EXPECT_LT(skewed.back(), 0.8 * kMean);
  }
}

TEST(Router, LoadsKeepTheirShares) {
  const std::vector<double> loads = loadsOf(byLoads({450, 300, 0, 200, 50}), 6, 2, 10'000);
  const std::vector<double> expected{9000, 6000, 0, 4000, 1000, 0};
  for (int expert = 0; expert < 6; ++expert) EXPECT_NEAR(loads[expert], expected[expert], expected[expert] / 10);
}

TEST(Router, AnyLoadsGiveDistinctExpertsThatAreInUse) {
  Random random(2, Stream::kRouting);
  for (int trial = 0; trial < 200; ++trial) {
    std::vector<double> counts(1 + random.below(20));
    for (double& count : counts) count = std::floor(std::pow(10, 16 * random.uniform() - 2));
    counts.back() = 1;
    const auto used = std::ssize(counts) - std::count(counts.begin(), counts.end(), 0);
    const auto loads = loadsOf(byLoads(counts), std::ssize(counts), 1 + random.below(used), 20);
    for (std::size_t expert = 0; expert < counts.size(); ++expert)
      ASSERT_TRUE(counts[expert] > 0 || loads[expert] == 0);
  }
}

TEST(TokenSource, DealsATraceToTheRanksInTurnAndRepeatsIt) {
  const auto trace = std::make_shared<RoutingFile>(readRoutingFile(TempFile("expert_0\n0\n1\n2\n3\n4\n").path()));
  const TokenSource source({.hidden = 1, .experts = 5, .topk = 1, .tokens = 3, .routing = {.file = trace}}, 2);
  const auto idsOf = [&](int batch, int rank) {
    const Tensor ids = source.choices(batch, rank).ids;
    return std::vector(ids.row<int>(0), ids.row<int>(3));
  };
  EXPECT_EQ(idsOf(0, 0), (std::vector{0, 2, 4}));
  EXPECT_EQ(idsOf(0, 1), (std::vector{1, 3, 0}));
  EXPECT_EQ(idsOf(1, 0), (std::vector{1, 3, 0}));
}

TEST(Reference, RoundsWhereTheReductionSays) {
  // In BF16, 256 + 1 is a tie that rounds back to 256.
  const auto sum = [](Reduction reduction, std::vector<int> nodeOfRank, std::vector<int> ids) {
    const Workload workload{.hidden = 1, .experts = 3, .topk = 3, .reduction = reduction};
    return Reference(workload, StandIn::kIdentity, Placement::blocks(3, 3), std::move(nodeOfRank))
        .combined(std::vector{1.0F}, {std::move(ids), {256, 1, 1}})[0];
  };
  EXPECT_EQ(sum(Reduction::exact(), {0, 0, 1}, {0, 0, 2}), 258);
  EXPECT_EQ(sum(Reduction::nested(), {0, 0, 0}, {0, 1, 2}), 258);
  EXPECT_EQ(sum(Reduction::nested(), {0, 0, 0}, {0, 1, 0}), 256);
  EXPECT_EQ(sum(Reduction::nested(), {0, 1, 0}, {0, 1, 2}), 256);
  EXPECT_EQ(sum(Reduction::nested(), {0, 1, 1}, {0, 1, 2}), 258);
  EXPECT_EQ(sum(Reduction::exact(), {0, 0, 0}, {-1, 1, -1}), 1);
}

}  // namespace
}  // namespace crossdock::tools
