// `crossdock balance`, its files, and --placement, as users run them.

#include <fmt/core.h>

#include <array>

#include "common/model/placement_file.hpp"
#include "program.hpp"

namespace crossdock::tools {
namespace {

/// On two ranks, layer 0 is best as {0, 3} and {1, 2}, and layer 7 as {0, 2} and {1, 3}.
constexpr const char* kTwoLayers =
    "domain,layer,expert,count\n"
    "code,0,0,6\ncode,0,1,5\ncode,0,2,1\ncode,0,3,0\ncode,7,0,1\ncode,7,1,2\ncode,7,2,8\ncode,7,3,7\n"
    "news,0,0,2\nnews,0,1,2\nnews,0,2,1\nnews,0,3,1\n";

Ended succeed(const std::string& arguments) {
  Ended ended = run(arguments + " --json");
  EXPECT_EQ(ended.exit, 0) << arguments << '\n' << ended.err << ended.out;
  return ended;
}

std::string ownersIn(const std::string& path, const std::optional<std::string>& layer = {}) {
  const Placement placement = readPlacementFile(path, layer).placement;
  std::string owners;
  for (int expert = 0; expert < placement.experts(); ++expert) owners += std::to_string(placement.rankOf(expert));
  return owners;
}

std::string placementText(const std::string& placements, const std::string& version = "1") {
  return fmt::format("{{\"format_version\": {}, \"experts\": 3, \"ranks\": 2,\n\"placements\": [{}]}}", version,
                     placements);
}

TEST(BalanceCommand, ReadsSglangsCountsAndPassesOverDenseLayers) {
  for (const char* text : {R"({"logical_count": [[0.0, 0.0, 0.0, 0.0], [90.0, 70.0, 10.0, 30.0]]})",
                           R"({"logical_count": [[[0, 0, 0, 0], [90, 0, 10, 0]], [[0, 0, 0, 0], [0, 70, 0, 30]]]})",
                           "layer,expert,count\n0,0,0\n0,1,0\n0,2,0\n0,3,0\n1,0,90\n1,1,70\n1,2,10\n1,3,30\n"}) {
    const Ended ended = succeed("balance --ranks 2 " + TempFile(text).path());
    EXPECT_EQ(ended.at("/layers/0/layer") + " " + ended.at("/layers/0/max_load"), "1 100") << text;
    EXPECT_EQ(ended.at("/notes/0"), "layers without any load get no placement: \"0\"");
  }
}

TEST(BalanceCommand, BalancesEachLayerByItselfAndAddsUpDomains) {
  const TempFile loads(kTwoLayers);
  const TempFile output;
  const Ended all = succeed(fmt::format("balance {} --ranks 2 -o {}", loads.path(), output.path()));
  EXPECT_EQ(all.at("/layers/0"), R"({"default_max_load":15,"gap":0,"layer":"0","lower_bound":9,"max_load":9,)"
                                 R"("most_experts":2,"top_expert_load":8,"total_load":18})");
  EXPECT_EQ(output.read(), R"({
  "format_version": 1,
  "experts": 4,
  "ranks": 2,
  "placements": [
    {
      "layer": 0,
      "rank_of_expert": [0, 1, 1, 0]
    },
    {
      "layer": 7,
      "rank_of_expert": [0, 1, 0, 1]
    }
  ]
}
)");
  EXPECT_EQ(ownersIn(output.path(), "07"), "0101");

  const Ended one = run(fmt::format("balance {} --ranks 2 --layer 0 --domain NEWS -o {}", loads.path(), output.path()));
  EXPECT_TRUE(contains(one.out, "0       0.667    1.333     1.000        1.000  none"));
  EXPECT_EQ(readPlacementFile(output.path(), {}).layer, "0");
}

TEST(BalanceCommand, SaysWhenAMistypedLabelLeavesRowsOut) {
  const TempFile loads("domain,layer,expert,count\ncode.,0,0,9\ncode,0,1,2\ncode,0,2,2\n");
  EXPECT_TRUE(contains(run("balance --ranks 2 --domain code " + loads.path()).out, "has 2 rows for 3 experts"));
  EXPECT_EQ(succeed("balance --ranks 2 " + loads.path()).at("/notes"), "[]");
}

TEST(BalanceCommand, LetsRanksOwnDifferentNumbersOnlyOnRequest) {
  const TempFile loads("expert,count\n0,9\n1,2\n2,2\n3,2\n4,2\n5,2\n");
  for (const auto& [limit, maxLoad] :
       {std::pair{"", 13}, {" --max-experts-per-rank 4", 11}, {" --max-experts-per-rank any", 10}}) {
    EXPECT_EQ(succeed("balance --ranks 2 " + loads.path() + limit).number("/layers/0/max_load"), maxLoad);
  }
}

TEST(BalanceCommand, CountsATraceHoweverItWasSaved) {
  for (const char* text : {"layer,expert_0,expert_1\n3,0,1\n3,0,1\n3,0,-1\n3,2,-1\n4,1,2\n",
                           "\xef\xbb\xbfRouting\r\nLayer Idx;Expert 0;Expert 1\r\n3,0;0;1\r\n\r\n03;0;1\r\n4;1;2\r\n"
                           "3.0e+00;0;-1\r\n 3 ;2;-1\r\n"}) {
    const TempFile trace(text);
    const TempFile output;
    const Ended ended = succeed(fmt::format("balance {} --ranks 2 --experts 4 -o {}", trace.path(), output.path()));
    EXPECT_EQ(ended.number("/layers/0/total_load"), 6);
    EXPECT_EQ(ended.number("/layers/1/total_load"), 2);
    EXPECT_EQ(ownersIn(output.path(), "3"), "0110");
  }
}

TEST(BalanceCommand, RefusesBadInputAndLeavesTheOutputAlone) {
  std::string manyLayers = "layer,expert,count\n";
  for (int layer = 0; layer < 1025; ++layer) manyLayers += fmt::format("{},0,1\n", layer);
  const std::vector<std::array<std::string, 3>> cases{
      {kTwoLayers, "", "give --ranks"},
      {kTwoLayers, " --ranks 0", R"(--ranks is "0")"},
      {kTwoLayers, " --ranks 2 --layer 3", R"(has no layer "3"; give --layer one of "0", "7")"},
      {kTwoLayers, " --ranks 2 --domain law", R"(has no domain "law"; give --domain one of "code", "news")"},
      {kTwoLayers, " --ranks 2 --layer 7 --domain news", "no row of both"},
      {kTwoLayers, " --ranks 2 --experts 3", "line 5: expert 3 does not exist among 3"},
      {kTwoLayers, " --ranks 2 --max-experts-per-rank 1", "give a whole number from 2"},
      {"expert,count\n0,1\n", " --ranks 2 --layer 0", "has no column called layer"},
      {"expert,count\n0,1\n", " --ranks 2 --domain code", "no column called domain"},
      {"layer,expert,count\n0,0,1\n,1,1\n", " --ranks 2", "line 3: the layer is missing"},
      {"layer,expert,count\n0,0,1\n1,0,0\n", " --ranks 2 --layer 1", R"(layer "1": no expert was ever chosen)"},
      {R"({"logical_count": [[1, 2], [3]]})", " --ranks 2", "this list has 1 counts"},
      {R"({"logical_count": [[[1, 2]], []]})", " --ranks 2", "give 1 layers in every step"},
      {R"({"logical_count": [[1, 2]]})", " --ranks 2 --layer 1", "give --layer from 0 to 0"},
      {"expert_0\n-1\n", " --ranks 2", "no expert was ever chosen"},
      {manyLayers, " --ranks 2", "more than 1024 layers"},
      {"layer,expert,count\n0,0,1\n1,0,1\n2,0,1\n3,65535,1\n", " --ranks 2", "more than 240000 experts"},
      {R"({"command": "probe", "error": {}})", "", R"(no "expert_loads")"},
      {R"({"expert_loads": [1, -2]})", " --ranks 2", R"(is "-2")"},
      {R"({"expert_loads": [9007199254740992, 1]})", " --ranks 2", "total more than 2^53"},
      {R"({"expert_loads": [1, 2]})", " --ranks 2 --experts 3", "but --experts is 3"},
  };
  const TempFile output("kept");
  for (const auto& [text, flags, message] : cases) {
    const Ended ended = run(fmt::format("balance {} -o {}{}", TempFile(text).path(), output.path(), flags));
    EXPECT_EQ(ended.exit, 64) << message;
    EXPECT_TRUE(contains(ended.err, message));
  }
  EXPECT_EQ(output.read(), "kept");
  const TempFile loads(kTwoLayers);
  EXPECT_TRUE(contains(run(fmt::format("balance {0} --ranks 2 -o {0}", loads.path())).err, "would replace"));
  EXPECT_EQ(loads.read(), kTwoLayers);
}

TEST(PlacementFile, NamesTheLineAndTheCause) {
  const std::string one = R"({"layer": 1, "rank_of_expert": [0, 1, 0]})";
  const std::string oneAnd = one + ",";
  const std::string unnamed = R"({"rank_of_expert": [1, 1, 0]})";
  EXPECT_EQ(ownersIn(TempFile("\xef\xbb\xbf// ours\r\n" + placementText(unnamed + ",")).path(), "any"), "110");
  for (const auto& bad : std::vector<std::pair<std::string, std::string>>{
           {"expert,count\n", "not JSON"},
           {"[0, 1]", "no placement file"},
           {placementText(one, "2"), "this Crossdock reads 1"},
           {placementText(""), "there are 0 placements"},
           {placementText(R"({"rank_of_expert": [0, 1]})"), R"(line 2: "rank_of_expert" has 2 values)"},
           {placementText(R"({"rank_of_expert": [0, 1, 2]})"), R"(is "2"; give a whole number from 0 to 1)"},
           {placementText(oneAnd + one), R"(layer "1" has two placements)"},
           {placementText(oneAnd + unnamed), "has no layer"},
           {placementText(one), R"(has no layer "5"; give one of these as the layer: "1")"},
       }) {
    EXPECT_TRUE(contains(errorOf([&] { ownersIn(TempFile(bad.first).path(), "5"); }), bad.second));
  }
}

TEST(PlacementFile, ReadsBackAnyLayerName) {
  const TempFile file;
  const std::vector<LayerPlacement> layers{{"a \"b\"\n\\", Placement({1, 0}, 2)}, {"-3", Placement({0, 0}, 2)}};
  writePlacementFile(file.path(), layers);
  EXPECT_EQ(ownersIn(file.path(), layers[0].layer), "10");
  EXPECT_EQ(ownersIn(file.path(), layers[1].layer), "00");
  EXPECT_TRUE(contains(errorOf([&] { ownersIn(file.path()); }), "a placement for each of several layers"));
}

TEST(PlacementFlag, AProbesReportGivesAPlacementThatKeepsTheExactBits) {
  const std::string shape = " --routing skewed --experts 22 --topk 3 --hidden 40 --tokens 48";
  const Ended before = succeed("probe --ranks 4" + shape);
  const TempFile report(before.out);
  const TempFile placement;
  for (const char* limit : {"", " --max-experts-per-rank any"}) {
    const Ended balanced = succeed(fmt::format("balance {} -o {}{}", report.path(), placement.path(), limit));
    EXPECT_EQ(balanced.number("/layers/0/total_load"), 2 * 4 * 48 * 3);
    EXPECT_LT(balanced.number("/layers/0/max_load"), 0.7 * balanced.number("/layers/0/default_max_load"));
    for (const char* job : {"--ranks 4", "--nodes 3,1"}) {
      EXPECT_EQ(succeed(fmt::format("probe {} --placement {}{}", job, placement.path(), shape)).at("/digest"),
                before.at("/digest"));
    }
  }
  // Nested sums are rounded on each rank, so they show that the placement is really used.
  const std::string nested = "probe --ranks 4 --reduction nested" + shape;
  EXPECT_NE(succeed(nested + " --placement " + placement.path()).at("/digest"), succeed(nested).at("/digest"));
}

TEST(PlacementFlag, TheBenchmarkUsesTheChosenLayerOfBothFiles) {
  const TempFile trace("layer,expert_0\n0,0\n0,1\n1,1\n1,0\n");
  const TempFile placements(placementText(R"({"layer": 0, "rank_of_expert": [0, 1, 0]},)"
                                          R"({"layer": 1, "rank_of_expert": [0, 1, 1]},)"
                                          R"({"layer": 2, "rank_of_expert": [1, 0, 1]})"));
  const auto crossing = [&](const std::string& flags) {
    return succeed(fmt::format("bench --nodes 1,1 --tokens 1 --hidden 8 --iterations 1 --warmup 0 --placement {} {}",
                               placements.path(), flags))
        .number("/minimum_network_bytes");
  };
  // Rank r sends row r of the layer. If both rows cross, that is 16 bytes each, there and back.
  EXPECT_EQ(crossing("--layer 0 --routing " + trace.path()), 0);
  EXPECT_EQ(crossing("--layer 1 --routing " + trace.path()), 64);
  const TempFile withoutLayers("expert_0\n1\n0\n");
  EXPECT_EQ(crossing("--layer 2 --routing " + withoutLayers.path()), 0);
}

TEST(PlacementFlag, IsRefusedForAnotherJob) {
  const TempFile placement(placementText(R"({"rank_of_expert": [0, 1, 0]})"));
  const std::string probe = "probe --topk 1 --placement " + placement.path();
  for (const auto& [command, message] : std::vector<std::pair<std::string, std::string>>{
           {probe + " --ranks 3", "is for 2 ranks, but the job has 3"},
           {probe + " --experts 4", "places 3 experts, but there are 4 (--experts)"},
           {probe + " --layer 1", "--layer picks from"},
           {probe + " --domain code", "--domain picks from"},
       }) {
    const Ended ended = run(command);
    EXPECT_EQ(ended.exit, 64) << command;
    EXPECT_TRUE(contains(ended.err, message));
  }
}

TEST(PlacementFlag, RanksWithDifferentFilesAreNamed) {
  const TempFile mine(placementText(R"({"rank_of_expert": [0, 1, 0]})"));
  const TempFile theirs(placementText(R"({"rank_of_expert": [1, 1, 0]})"));
  const int port = freePort();
  Program first("probe --topk 1 --placement " + mine.path(), launched(0, 2, port));
  Program second("probe --topk 1 --placement " + theirs.path(), launched(1, 2, port));
  const Ended ended = first.wait();
  EXPECT_EQ(ended.exit, 1);
  EXPECT_TRUE(contains(ended.err + second.wait().err, "the ranks disagree about placement"));
}

}  // namespace
}  // namespace crossdock::tools
