// `crossdock probe` and `crossdock bench` on GPUs.

#include "tools/program.hpp"

#include <cstdlib>

#include "cuda/stand_in/hooks.hpp"

namespace crossdock::tools {
namespace {

const std::string kShape = " --json --hidden 200 --experts 10 --topk 3 ";

/// The harness hides this process's settings from the program.
Variables withDriver(Variables variables = {}) {
  if (const char* driver = std::getenv("CROSSDOCK_CUDA_DRIVER")) variables["CROSSDOCK_CUDA_DRIVER"] = driver;
  variables["CUDA_STAND_IN_GRANULARITY_KIB"] = "64";
  return variables;
}

Ended pass(const std::string& arguments, const Variables& variables = {}) {
  Ended ended = run(arguments, withDriver(variables));
  EXPECT_EQ(ended.exit, 0) << arguments << '\n' << ended.out << ended.err;
  return ended;
}

TEST(ProbeOnGpus, IsTheDefaultAndGivesTheDigestOfTheCpu) {
  for (const char* options :
       {"--ranks 1", "--ranks 3 --dtype fp8 --layout rank", "--ranks 2 --dtype fp32 --reduction nested", "--nodes 2,1",
        "--nodes 1,2 --dtype fp16 --reduction nested"}) {
    const std::string command = "probe --tokens 9" + kShape + options;
    const Ended gpu = pass(command);
    const Ended cpu = pass(command + " --device cpu");
    EXPECT_EQ(gpu.at("/device") + ' ' + cpu.at("/device"), "cuda cpu");
    EXPECT_EQ(gpu.at("/digest"), cpu.at("/digest")) << options;
    EXPECT_EQ(gpu.at("/fabric/gpu_path"), gpu.number("/nodes") > 1 ? "pinned host memory" : "null");
    EXPECT_EQ(cpu.at("/gpus") + cpu.at("/fabric/gpu_path"), "nullnull");
  }
}

TEST(ProbeOnGpus, OverNcclGivesTheDigestOfTheCpuWhichTakesTcp) {
  if (!test::standin::active()) GTEST_SKIP() << "needs a GPU for each rank";
  const Variables variables{{"CROSSDOCK_PROVIDER", "NCCL"}, {"CROSSDOCK_NCCL", test::standin::ncclPath()}};
  const std::string command = "probe --tokens 9 --nodes 2,1" + kShape;
  const Ended gpu = pass(command + "--require-provider nccl", variables);
  const Ended cpu = pass(command + "--device cpu", variables);
  EXPECT_EQ(gpu.at("/provider") + ' ' + cpu.at("/provider"), "nccl tcp");
  EXPECT_EQ(gpu.at("/digest"), cpu.at("/digest"));
}

TEST(ProbeOnGpus, WithNoneVisibleExitsOrRunsOnTheCpuAndSaysSo) {
  const Variables hidden{{"CUDA_VISIBLE_DEVICES", ""}};
  for (const char* command : {"probe", "bench"}) {
    const Ended refused = run(command + kShape + "--device cuda", withDriver(hidden));
    EXPECT_EQ(refused.exit, 4);
    EXPECT_TRUE(contains(refused.at("/error/message"), "CUDA_VISIBLE_DEVICES"));
  }
  EXPECT_EQ(pass("probe --tokens 1" + kShape, hidden).at("/device"), "cpu");
}

TEST(ProbeOnGpus, H34RanksTakeDistinctGpusOrAreSaidToShare) {
  if (!test::standin::active()) GTEST_SKIP() << "needs six GPUs";
  const auto probe = [](const char* first, const char* second) {
    const int port = freePort();
    const auto variablesOf = [&](int rank, const char* visible) {
      Variables variables = withDriver(launched(rank, 2, port));
      variables.insert({{"LOCAL_RANK", "0"}, {"CUDA_VISIBLE_DEVICES", visible}});
      return variables;
    };
    Program other("probe --tokens 2" + kShape, variablesOf(1, second));
    Ended ended = run("probe --tokens 2" + kShape, variablesOf(0, first));
    EXPECT_EQ(ended.exit + other.wait().exit, 0) << ended.err;
    return ended;
  };
  const Ended apart = probe("5", "2");
  EXPECT_NE(apart.at("/gpus/bus_ids/0"), apart.at("/gpus/bus_ids/1"));
  EXPECT_EQ(apart.at("/gpus/sharing_ranks"), "[]");
  EXPECT_EQ(probe("5,2", "5,2").at("/gpus"), apart.at("/gpus"));
  EXPECT_EQ(probe("5", "2,5").at("/gpus/sharing_ranks"), "[0,1]");

  const Ended crowded = pass("probe --ranks 3 --tokens 2 --hidden 8", {{"CUDA_VISIBLE_DEVICES", "0,1"}});
  EXPECT_TRUE(contains(crowded.out, "ranks 0, 2 share GPUs"));
}

TEST(BenchOnGpus, ChecksItsResultAndCountsAsOnTheCpu) {
  for (const char* options : {"--ranks 2", "--ranks 2 --dtype fp8",
                              "--nodes 2,1 --combine-input ordinary --reduction nested", "--nodes 1,1 --layout rank"}) {
    const std::string command = "bench --tokens 64 --iterations 2 --warmup 1" + kShape + options;
    const Ended gpu = pass(command + " --device cuda", {{"EP_NUM_SMS", "1"}});
    const Ended cpu = pass(command + " --device cpu");
    EXPECT_EQ(gpu.at("/shape/device"), "cuda");
    EXPECT_EQ(gpu.at("/settings/max_sms/value"), "1");
    EXPECT_EQ(gpu.at("/gpu_path"), gpu.number("/shape/nodes") > 1 ? "pinned host memory" : "null");
    EXPECT_GE(gpu.number("/network_bytes"), gpu.number("/minimum_network_bytes"));
    for (const char* key : {"/row_bytes", "/minimum_network_bytes", "/live_bytes"})
      EXPECT_EQ(gpu.at(key), cpu.at(key)) << key;
  }
}

}  // namespace
}  // namespace crossdock::tools
