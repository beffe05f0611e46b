// The commands as users run them.

#include "program.hpp"

#include <fmt/core.h>

#include <set>

#include "measure/bench/round_trips.hpp"

namespace crossdock::tools {
namespace {

Ended pass(const std::string& arguments, const Variables& variables = {}) {
  Ended ended = run(arguments + " --json", variables);
  EXPECT_EQ(ended.exit, 0) << arguments << '\n' << ended.err << ended.out;
  EXPECT_EQ(ended.at("/verdict"), "PASS");
  EXPECT_EQ(ended.at("/format_version"), "1");
  return ended;
}

std::string shapeOf(const Ended& ended) {
  return fmt::format("{} ranks, {} nodes, {} x {} x {}", ended.at("/ranks"), ended.at("/nodes"), ended.at("/hidden"),
                     ended.at("/experts"), ended.at("/topk"));
}

TEST(ProbeCommand, DefaultsToTwoRanksAndSaysThatTheFabricWasNotTested) {
  const Ended ended = pass("probe");
  EXPECT_EQ(shapeOf(ended), "2 ranks, 1 nodes, 2048 x 128 x 8");
  EXPECT_EQ(ended.at("/fabric/tested"), "false");
  const Ended text = run("probe --tokens 2");
  EXPECT_TRUE(contains(text.out, "not tested"));
  EXPECT_TRUE(text.out.ends_with("\nPASS\n"));
}

TEST(CommandLine, GuidesANewUser) {
  EXPECT_TRUE(contains(run("prob").err, "did you mean probe?"));
  EXPECT_TRUE(contains(run("card chek").err, "did you mean check?"));
  EXPECT_TRUE(contains(run("probe --rnaks=2").err, "did you mean --ranks?"));
  EXPECT_FALSE(contains(run("zebra").err, "did you mean"));
  EXPECT_TRUE(contains(run("run --help").out, "crossdock run [OPTIONS] -- COMMAND"));
  EXPECT_TRUE(contains(run("run --help").out, "-- COMMAND"));
  EXPECT_TRUE(contains(run("env").err, "nothing to set; give --profile"));
}

TEST(ProbeCommand, PassesOnTwentyFourRanks) {
  EXPECT_EQ(shapeOf(pass("probe --ranks 24 --tokens 16")), "24 ranks, 1 nodes, 2048 x 128 x 8");
}

TEST(ProbeCommand, PassesOnAConfigWithATraceOrLoads) {
  const TempFolder folder;
  folder.write("config.json",
               R"({"model_type": "mixtral", "hidden_size": 96, "num_local_experts": 4, "num_experts_per_tok": 2})");
  for (const char* routing : {"layer,token,expert_0,expert_1,weight_0,weight_1\n0,0,3,1,0.7,0.3\n0,1,0,3,0.5,0.5\n",
                              "layer,token,expert_0,expert_1\n0,0,2,1\n1,0,0,3\n",
                              "domain,layer,expert,count\nweb,0,0,900\nweb,0,1,40\nweb,0,2,0\nweb,0,3,60\n"}) {
    const Ended ended = pass(
        fmt::format("probe --ranks 3 --model {} --routing {}", folder.path(), folder.write("routing.csv", routing)));
    EXPECT_EQ(shapeOf(ended), "3 ranks, 1 nodes, 96 x 4 x 2");
  }
}

class ProbeOnNodes : public ::testing::TestWithParam<std::string> {};

TEST_P(ProbeOnNodes, PassesAndProvesThePath) {
  const Ended ended = pass("probe --tokens 16 --hidden 256 --require-provider tcp --nodes " + GetParam());
  EXPECT_EQ(ended.at("/node_sizes"), '[' + GetParam() + ']');
  for (int node = 0; node < ended.number("/nodes"); ++node) {
    EXPECT_GE(ended.number(fmt::format("/fabric/nodes/{}/bytes_sent", node)), 1 << 20);
    EXPECT_GE(ended.number(fmt::format("/fabric/nodes/{}/counter_growth", node)), 1 << 20);
  }
}

INSTANTIATE_TEST_SUITE_P(Sizes, ProbeOnNodes, ::testing::Values("8,8,8", "3,1,2", "1,1,1,1,1", "2,2,2,2,2,2,2"));

TEST(ProbeCommand, PassesInEveryTypeLayoutAndReduction) {
  std::set<std::string> digests;
  for (const std::string_view dtype : {"bf16", "fp16", "fp32", "fp8"}) {
    for (const char* layout : {"expert", "rank"}) {
      for (const char* reduction : {"exact", "nested"}) {
        // Opening a fabric is slow, so only the smallest and the largest type cross nodes.
        const char* job = dtype == "fp8" || dtype == "fp32" ? "--nodes 1,2" : "--ranks 3";
        const std::string mode = fmt::format("{} --dtype {} --layout {} --reduction {}", job, dtype, layout, reduction);
        digests.insert(
            pass("probe --model deepseek-v3 --hidden 137 --tokens 9 --routing skewed " + mode).at("/digest"));
      }
    }
  }
  // On one node the two reductions are the same sum in the rank layout. Every other option changes the bits.
  EXPECT_EQ(digests.size(), 16 - 2);
}

TEST(ProbeCommand, PassesOnOddRouting) {
  const TempFile trace("expert_0,expert_1,expert_2\n-1,-1,-1\n1,1,1\n0,-1,1\n");
  for (const char* layout : {"expert", "rank"}) {
    pass(fmt::format("probe --nodes 2,1 --hidden 1 --tokens 5 --layout {} --routing {}", layout, trace.path()));
  }
  pass("probe --nodes 1,1 --hidden 1 --tokens 1 --experts 1 --topk 1");
}

TEST(ProbeCommand, TheDigestDependsOnlyOnTheTokens) {
  const std::string command = "probe --model deepseek-v3 --hidden 72 ";
  const std::string digest = pass(command + "--ranks 1 --tokens 24").at("/digest");
  for (const char* job : {"--ranks 4 --tokens 6", "--nodes 2,2 --tokens 6", "--nodes 3,1,2 --tokens 4"}) {
    EXPECT_EQ(pass(command + job).at("/digest"), digest) << job;
  }
  EXPECT_NE(pass(command + "--ranks 1 --tokens 24 --seed 1").at("/digest"), digest);
  // Users keep digests, so neither a platform nor a release may change them.
  EXPECT_EQ(digest, "9eb1e2ac1e54fa12");
}

TEST(ProbeCommand, NeverSubstitutesAProviderOrADevice) {
  const Ended fallen = run("probe --json --tokens 1 --nodes 1,1 --require-provider efa");
  EXPECT_EQ(fallen.exit, 1);
  EXPECT_TRUE(contains(fallen.at("/problems/0"), "not efa"));
  EXPECT_EQ(run("probe --tokens 1 --ranks 2 --require-provider tcp").exit, 2);

  const Ended missing = run("probe --json --nodes 1,1", {{"CROSSDOCK_PROVIDER", "no-such-provider"}});
  EXPECT_EQ(missing.exit, 4) << missing.err;
  const Ended gpu = run("probe --json --device cuda", {{"CROSSDOCK_CUDA_DRIVER", "libabsent.so"}});
  EXPECT_EQ(gpu.exit, 4);
  EXPECT_TRUE(contains(gpu.at("/error/message"), cuda::architectures().empty() ? "without CUDA" : "libabsent.so"));
}

TEST(ProbeCommand, ShowsEachValueWithItsOrigin) {
  const Variables variables{{"EP_HIDDEN", " 24 "}, {"EP_EXPERTS", "10"},        {"EP_TOPK", "3"},
                            {"EP_TOKENS", "5"},    {"EP_NUM_SMS", "8"},         {"GPUS_PER_NODE", "3"},
                            {"EP_NUM_QPS", "2"},   {"CUDA_VISIBLE_DEVICES", ""}};
  const Ended ended = pass("probe --topk 2", variables);
  EXPECT_EQ(shapeOf(ended), "3 ranks, 1 nodes, 24 x 10 x 2");
  EXPECT_EQ(ended.at("/settings/tokens"), R"({"origin":"EP_TOKENS","value":5})");
  for (const char* part : {"(EP_HIDDEN)", "(GPUS_PER_NODE)", "--topk overrides EP_TOPK", "EP_NUM_SMS has no effect",
                           "EP_NUM_QPS has no effect"}) {
    EXPECT_TRUE(contains(ended.err, part));
  }
  const Ended modelled = pass("probe --model deepseek-v3 --hidden 8 --experts 20", variables);
  EXPECT_EQ(shapeOf(modelled), "3 ranks, 1 nodes, 8 x 20 x 8");
  EXPECT_TRUE(contains(modelled.at("/notes"), "groups are not used"));
}

TEST(Usage, BadInputExits64WithOneJsonObject) {
  const TempFile trace("expert_0,expert_1\n1,2\n9,0\n");
  const TempFile loads("expert,count\n0,4\n1,0\n");
  for (const auto& [arguments, cause] : std::vector<std::pair<std::string, std::string>>{
           {"prob", "prob"},
           {"probe --wat", "--wat"},
           {"probe --ranks 0", R"(--ranks is "0")"},
           {"probe --ranks 100000", "from 1 to 512"},
           {"probe --nodes 2,,2", R"(--nodes is "2,,2")"},
           {"probe --nodes 500,500", "use a launcher"},
           {"probe --nodes 2,2 --ranks 3", "adds up to 4"},
           {"probe --hidden 1e3", R"(--hidden is "1e3")"},
           {"probe --tokens 99999999999999999999", "--tokens is"},
           {"probe --tokens 16000000 --hidden 1000000", "would need about"},
           {"probe --experts 4", "cannot choose 8 (default) of 4 experts (--experts)"},
           {"probe --dtype int4", "give one of bf16, fp16, fp32, fp8"},
           {"probe --timeout nan", "--timeout is"},
           {"probe --model \xff\x1b", "neither a file nor a preset"},
           {"probe --routing skewd", "give uniform, skewed or a CSV file"},
           {"probe --experts 8 --routing " + trace.path(), "line 3: expert 9 does not exist among 8"},
           {"probe --model olmoe --routing " + trace.path(), "has 2 experts per token, but top-k is 8 (--model)"},
           {"probe --topk 2 --routing " + loads.path(), "has 1 expert with a count above 0"},
           {"bench --iterations 0", "--iterations is"},
           {"bench --combine-input disk", "give one of result, ordinary, heap"},
       }) {
    const Ended ended = run(arguments + " --json");
    EXPECT_EQ(ended.exit, 64) << arguments;
    EXPECT_TRUE(contains(ended.at("/error/message"), cause));
    EXPECT_TRUE(contains(ended.err, cause));
  }
  EXPECT_TRUE(contains(run("probe", {{"EP_TOPK", "eight"}}).err, R"(EP_TOPK is "eight")"));
  EXPECT_EQ(run("probe --json=true --wat").at("/exit_code"), "64");
  EXPECT_EQ(run("").exit, 64);
  EXPECT_EQ(run("bench --help").exit, 0);
}

TEST(BenchCommand, ReportsOneShape) {
  const Ended ended = pass("bench --tokens 4 --iterations 1100 --warmup 0");
  EXPECT_EQ(ended.at("/shape"),
            R"({"device":"cpu","dtype":"bf16","experts":128,"hidden":2048,"layout":"expert","nodes":1,"ranks":2,)"
            R"("reduction":"exact","tokens":4,"topk":8})");
  EXPECT_EQ(ended.at("/iterations"), "1100");
  EXPECT_EQ(ended.at("/warmup"), "0");
  for (const char* part : {"/dispatch_us", "/combine_us"}) {
    EXPECT_GT(ended.number(part), 0);
    EXPECT_GT(ended.number("/round_trip_us"), ended.number(part));
  }
  EXPECT_EQ(ended.at("/network_bytes"), "0");
  EXPECT_EQ(ended.at("/provider"), "null");
  EXPECT_GT(ended.number("/overhead_bytes"), 0);
}

TEST(BenchCommand, CountsBytes) {
  // Each token has two experts on either node, so `exact` brings two rows back where `nested` brings one.
  const TempFile trace("expert_0,expert_1,expert_2,expert_3\n0,1,2,3\n");
  constexpr double kBatchBytes = 32 * 4096;
  for (const auto& [reduction, crossings] : {std::pair{"nested", 2}, {"exact", 3}}) {
    const Ended ended =
        pass(fmt::format("bench --nodes 1,1 --tokens 32 --iterations 4 --warmup 1 --reduction {} --routing {}",
                         reduction, trace.path()));
    EXPECT_EQ(ended.number("/minimum_network_bytes"), 2 * 2 * kBatchBytes);
    EXPECT_NEAR(ended.number("/network_bytes") / (2 * crossings * kBatchBytes), 1.025, 0.025);
    EXPECT_NEAR(ended.number("/live_bytes") / ((1 + 4 + 1) * kBatchBytes), 1, 0.01);
    EXPECT_GT(ended.number("/staging_bytes"), 0);
  }
}

TEST(BenchCommand, VerifiesEveryMode) {
  for (const char* mode : {"--layout rank", "--layout rank --reduction nested --combine-input heap --dtype fp16",
                           "--combine-input heap --dtype fp8", "--reduction nested --combine-input ordinary",
                           "--dtype fp8", "--dtype fp32"}) {
    const Ended ended =
        pass(fmt::format("bench --ranks 3 --tokens 300 --hidden 24 --iterations 2 --warmup 1 {}", mode));
    EXPECT_GT(ended.number("/round_trip_us"), 0);
  }
}

TEST(BenchCheck, RefusesAMissingOrWrongResult) {
  forgetJobVariables();
  const BenchData data({.hidden = 8, .experts = 4, .topk = 2, .tokens = 5}, Group{});
  Exchange exchange(Group{}, {.numExperts = 4});
  EXPECT_TRUE(data.findWrongToken(0, exchange));
  RoundTrips trips(data, exchange, CombineInput::kResult);
  std::ignore = trips.time(1);
  const std::size_t earlier = trips.lastBatch();
  std::ignore = trips.time(1);
  EXPECT_EQ(data.findWrongToken(trips.lastBatch(), exchange), std::nullopt);
  EXPECT_TRUE(data.findWrongToken(earlier, exchange)) << "the routing did not change";
  *data.out.row<char>(3) ^= 1;
  EXPECT_TRUE(contains(data.findWrongToken(trips.lastBatch(), exchange).value_or(""), "token 3 of rank 0"));
}

TEST(BenchCommand, SweepsSizesAndChoosesItsOwnIterations) {
  const Ended ended = run("bench --hidden 8");
  EXPECT_EQ(ended.exit, 0) << ended.err;
  for (const char* part : {"round trip", "  8  ", "  128  ", "  4096  "}) EXPECT_TRUE(contains(ended.out, part));
}

}  // namespace
}  // namespace crossdock::tools
