// A probe is worth only what it catches: each test plants a fault between the library and the checks.

#include "measure/probe/probe.hpp"

#include <algorithm>
#include <csignal>
#include <cstring>

#include "common/ranks/gather.hpp"
#include "program.hpp"

namespace crossdock::tools {
namespace {

constexpr int kHidden = 16;
/// Each rank's token 1 has so small a weight that it vanishes beside the others.
constexpr const char* kProbeTrace =
    "expert_0,expert_1,weight_0,weight_1\n0,3,90,90\n1,2,90,90\n0,2,0.01,0.01\n2,0,0.01,0.01\n";
constexpr int kSmallToken = 1;

class Probe : public ::testing::Test {
 protected:
  Ended run() {
    forgetJobVariables();
    Ended ended;
    const auto keep = [&](const Report& report) { ended = {.out = report.json, .err = report.text}; };
    const ExitCode exit = runProbe(flags_, keep, seams_);
    ended.exit = static_cast<int>(exit);
    return ended;
  }

  /// Runs with rank 1's small token changed on its return in the last round, and expects FAIL.
  Ended failWithSmallToken(void (*change)(std::uint16_t* row)) {
    seams_.afterCombine = [change](const Group& group, int round, const Tensor& rows) {
      if (group.rank == 1 && round == 1) change(rows.row<std::uint16_t>(kSmallToken));
    };
    return fail("rank 1, round 1: token 1 came back");
  }

  Ended fail(const std::string& problem) {
    Ended ended = run();
    EXPECT_EQ(ended.exit, 1) << ended.out;
    EXPECT_EQ(ended.at("/verdict"), "FAIL");
    EXPECT_TRUE(contains(ended.out, problem));
    EXPECT_TRUE(ended.err.ends_with("FAIL\n"));
    return ended;
  }

  /// Makes each reading of a rank's one NIC `step` higher than the last, or unreadable.
  void fakeCounters(std::optional<std::int64_t> step) {
    flags_.job = {.nodes = "1,1"};
    seams_.readCounters = [step, total = std::uint64_t{1} << 40](const std::vector<std::string>&) mutable {
      return std::vector<CounterReading>{{"nic0", step ? std::optional(total += *step) : std::nullopt, "a stand-in"}};
    };
  }

  TempFile trace_{kProbeTrace};
  ProbeFlags flags_{.job = {.ranks = "2"},
                    .workload = {.hidden = std::to_string(kHidden), .tokens = "2", .routing = trace_.path()}};
  ProbeSeams seams_;
};

TEST_F(Probe, PassesWhenNothingIsPlanted) {
  const Ended ended = run();
  EXPECT_EQ(ended.exit, 0) << ended.out;
  EXPECT_EQ(ended.at("/checks/tokens_returned"), "8");
  EXPECT_EQ(ended.at("/checks/rows_received"), "16");
  EXPECT_TRUE(contains(ended.err, "not tested"));
}

TEST_F(Probe, FailsWhenOneSmallTokenIsCorrupted) {
  const Ended ended = failWithSmallToken([](std::uint16_t* row) { std::reverse(row, row + kHidden); });
  EXPECT_EQ(ended.at("/checks/beyond_tolerance"), "1");
}

TEST_F(Probe, FailsOnOneWrongBitWithinTheTolerance) {
  const std::string healthy = run().at("/digest");
  const Ended ended = failWithSmallToken([](std::uint16_t* row) { row[kHidden - 1] ^= 1; });
  EXPECT_EQ(ended.at("/checks/beyond_tolerance"), "0");
  EXPECT_EQ(ended.at("/checks/wrong_bits"), "1");
  EXPECT_NE(ended.at("/digest"), healthy);
}

TEST_F(Probe, FailsWhenOneSmallTokenIsDropped) {
  const Ended ended = failWithSmallToken([](std::uint16_t* row) { std::fill_n(row, kHidden, 0); });
  EXPECT_EQ(ended.at("/checks/dropped"), "1");
}

TEST_F(Probe, NanFailsEveryComparison) {
  const Ended ended = failWithSmallToken([](std::uint16_t* row) { row[3] = 0x7fc0; });
  EXPECT_EQ(ended.at("/checks/beyond_tolerance"), "1");
  EXPECT_EQ(ended.at("/checks/wrong_bits"), "1");
}

TEST_F(Probe, FailsWhenOneSmallTokenReturnsToTheWrongRank) {
  seams_.afterCombine = [](const Group& group, int round, const Tensor& rows) {
    auto* row = rows.row<std::uint16_t>(kSmallToken);
    const auto both = gatherArrays(group, std::vector(row, row + kHidden));
    if (round == 0) std::copy_n(both.begin() + (group.rank == 0 ? kHidden : 0), kHidden, row);
  };
  EXPECT_EQ(fail("rank 0, round 0: token 1 came back").at("/checks/beyond_tolerance"), "2");
}

TEST_F(Probe, FailsOnWhatArrivesWrong) {
  struct Fault {
    const char* layout;
    const char* dtype;
    void (*plant)(Dispatched&);
    const char* problem;
  };
  for (const Fault& fault : {
           Fault{"expert", "bf16", [](Dispatched& got) { *got.rows.row<char>(1) ^= 1; },
                 "received row 1 does not hold the values of token 0 from rank 1"},
           Fault{"expert", "bf16",
                 [](Dispatched& got) { std::swap_ranges(got.rows.row(0), got.rows.row(1), got.rows.row(1)); },
                 "received row 0 does not hold the values of token 1 from rank 0"},
           Fault{"expert", "bf16", [](Dispatched& got) { --got.rows.rows; }, "3 rows arrived instead of 4"},
           Fault{"expert", "bf16",
                 [](Dispatched& got) { got.counts = std::vector<std::int64_t>(got.counts.size(), 7); },
                 "the counts per expert differ"},
           Fault{"expert", "fp8", [](Dispatched& got) { *got.scales.value().row<char>(0) ^= 1; }, "the scales"},
           Fault{"rank", "fp16", [](Dispatched& got) { *got.weights.value().row<char>(0) ^= 1; }, "the weights"},
           Fault{"rank", "fp32", [](Dispatched& got) { *got.ids.value().row<int>(0) = 99; }, "the expert ids"},
       }) {
    flags_.workload.layout = fault.layout;
    flags_.workload.dtype = fault.dtype;
    seams_.afterDispatch = [&](const Group& group, int round, Dispatched& got) {
      if (group.rank == 1 && round == 0) fault.plant(got);
    };
    EXPECT_NE(fail(fault.problem).at("/checks/wrong_arrivals"), "0");
  }
}

TEST_F(Probe, NamesARankThatDiesBetweenCalls) {
  seams_.afterDispatch = [](const Group& group, int, Dispatched&) {
    if (group.rank == 1) raise(SIGKILL);
  };
  EXPECT_EQ(fail("died of signal 9").at("/error/ranks"), "[1]");
}

TEST_F(Probe, BlamesTheRankThatFailedAndNotThoseThatSawItGo) {
  seams_.afterDispatch = [](const Group& group, int, Dispatched&) {
    if (group.rank == 1) throw std::bad_alloc();
  };
  EXPECT_EQ(fail("rank 1 ran out of memory").at("/error/kind"), "out_of_memory");
}

TEST_F(Probe, TheTimeLimitEndsAFrozenRun) {
  flags_.job.timeLimit = "0.5";
  seams_.afterCombine = [](const Group&, int, const Tensor&) { raise(SIGSTOP); };
  EXPECT_EQ(fail("the time limit of 0.5 s passed").at("/error/ranks"), "[0,1]");
}

TEST_F(Probe, FailsWhenTheCountersDoNotGrow) {
  fakeCounters(1000);
  fail("the counters of nic0 grew by only");
  fakeCounters(kCounterThreshold);
  EXPECT_EQ(run().exit, 0);
}

TEST_F(Probe, UnreadableOrResetCountersAreInconclusive) {
  for (const std::optional<std::int64_t> step : {std::optional<std::int64_t>(), {-1}}) {
    fakeCounters(step);
    const Ended ended = run();
    EXPECT_EQ(ended.exit, 2);
    EXPECT_EQ(ended.at("/verdict"), "INCONCLUSIVE");
    EXPECT_EQ(ended.at("/fabric/counter_growth"), "null");
  }
  failWithSmallToken([](std::uint16_t* row) { row[0] ^= 1; });
}

TEST_F(Probe, RanksThatShareANicCountItOnce) {
  fakeCounters(kCounterThreshold / 6);
  flags_.job.nodes = "2,2";
  fail("the counters of nic0 grew by only");
}

TEST(Provider, MatchesByFamily) {
  EXPECT_TRUE(providerMatches("efa-direct", "EFA"));
  EXPECT_TRUE(providerMatches("efa-direct", "efa-direct"));
  EXPECT_TRUE(providerMatches("verbs;ofi_rxm", "verbs"));
  EXPECT_TRUE(providerMatches("net", "tcp"));
  EXPECT_FALSE(providerMatches("efa", "efa-direct"));
  EXPECT_FALSE(providerMatches("tcp;ofi_rxm", "efa"));
  EXPECT_FALSE(providerMatches("tcp;ofi_rxm", "verbs;ofi_rxm"));
}

}  // namespace
}  // namespace crossdock::tools
