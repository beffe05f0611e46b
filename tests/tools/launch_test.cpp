// Who takes part, and what is said when one of them does not.

#include <sys/stat.h>
#include <unistd.h>

#include <csignal>
#include <deque>
#include <fstream>
#include <numeric>
#include <set>

#include "common/ranks/gather.hpp"
#include "measure/launch/cores.hpp"
#include "measure/launch/local_ranks.hpp"
#include "measure/launch/run_job.hpp"
#include "program.hpp"

namespace crossdock::tools {
namespace {

const std::string kProbe = "probe --json --tokens 4 --hidden 32";
const std::string kEndless = "bench --json --tokens 4 --hidden 32 --iterations 10000000";

LocalResult runRanks(int ranks, double timeout, const std::function<Report(const Group&)>& body) {
  return runLocalRanks(ranks, timeout, std::chrono::steady_clock::now() + std::chrono::minutes(2), body);
}

/// Starts three ranks as a launcher would. Rank r also gets `extra(r)`.
std::deque<Program> launch(const std::string& arguments, const std::function<Variables(int)>& extra = {}) {
  const int port = freePort();
  std::deque<Program> ranks;
  for (int rank = 0; rank < 3; ++rank) {
    Variables variables = extra ? extra(rank) : Variables{};
    variables.merge(launched(rank, 3, port));
    ranks.emplace_back(arguments, variables);
  }
  return ranks;
}

/// Expects all ranks to exit with `exit` and only rank 0 to report. Returns that, with everyone's standard error.
Ended endOf(std::deque<Program> ranks, int exit) {
  Ended job = ranks[0].wait();
  EXPECT_EQ(job.exit, exit) << job.err << job.out;
  for (ranks.pop_front(); !ranks.empty(); ranks.pop_front()) {
    const Ended ended = ranks[0].wait();
    EXPECT_EQ(ended.exit, exit) << ended.err;
    EXPECT_EQ(ended.out, "");
    job.err += ended.err;
  }
  EXPECT_FALSE(contains(job.err + job.out, "not-to-be-printed"));
  return job;
}

bool hasExchange(pid_t pid) {
  std::string maps;
  getline(std::ifstream("/proc/" + std::to_string(pid) + "/maps"), maps, '\0');
  return occurrences(maps, "memfd:") > 0;
}

/// Only a zombie, or a process that is gone, has no memory.
bool hasEnded(pid_t pid) {
  long pages = 0;
  std::ifstream("/proc/" + std::to_string(pid) + "/statm") >> pages;
  return pages == 0;
}

TEST(LocalRanks, GatherMessagesOfAnyLength) {
  const LocalResult result = runRanks(3, 60, [](const Group& group) {
    for (const int length : {1, 4096, 4097, 50'000}) {
      std::vector<int> mine(length);
      std::vector<int> all(mine.size() * group.size);
      std::iota(mine.begin(), mine.end(), group.rank * length);
      std::iota(all.begin(), all.end(), 0);
      if (gatherArrays(group, mine) != all) throw std::runtime_error("garbled");
    }
    return Report{ExitCode::kInconclusive, std::string(200'000, 'x'), "{}"};
  });
  const auto& report = std::get<Report>(result.outcome.value());
  EXPECT_EQ(report.exit, ExitCode::kInconclusive);
  EXPECT_EQ(report.text.size(), 200'000);
}

TEST(LocalRanks, GetCoresOfTheirOwnWhenThereAreEnough) {
  const std::size_t cpus = cpusByCore().size();
  if (cpus < 2) GTEST_SKIP() << "there is only one core";
  const LocalResult result = runRanks(2, 60, [](const Group& group) {
    const std::vector<int> all = gatherArrays(group, cpusByCore());
    return Report{.text = std::to_string(std::set(all.begin(), all.end()).size()) + '/' + std::to_string(all.size())};
  });
  const std::string used = std::to_string(cpus / 2 * 2);
  EXPECT_EQ(std::get<Report>(result.outcome.value()).text, used + '/' + used);
}

TEST(LocalRanks, TheAllGatherNamesADeadRank) {
  const LocalResult result = runRanks(3, 60, [](const Group& group) {
    if (group.rank == 1) _exit(7);
    meet(group);
    return Report{};
  });
  EXPECT_TRUE(contains(std::get<Error>(result.outcome.value()).what(), "exited with status 7"));
  EXPECT_EQ(std::get<Error>(result.outcome.value()).ranks(), std::vector{1});
  EXPECT_EQ(result.bystanders, (std::vector{0, 2}));
}

TEST(LocalRanks, TheAllGatherNamesAFrozenRankWhichIsThenKilled) {
  const LocalResult result = runRanks(2, 0.1, [](const Group& group) {
    if (group.rank == 0) raise(SIGSTOP);
    meet(group);
    return Report{};
  });
  EXPECT_TRUE(contains(std::get<Error>(result.outcome.value()).what(), "rank 0 did not reach an all-gather"));
  EXPECT_EQ(result.unfinished, std::vector{0});
}

TEST(LocalRanks, DieWithTheirParent) {
  Program program(kEndless + " --ranks 3");
  const std::vector<pid_t> children = program.awaitChildren(3);
  kill(program.pid(), SIGKILL);
  for (const pid_t child : children) EXPECT_TRUE(eventually([&] { return hasEnded(child); }));
}

TEST(LocalRanks, ADeathIsToldOnce) {
  Program program(kEndless + " --nodes 2,2");
  const pid_t victim = program.awaitChildren(4)[2];
  ASSERT_TRUE(eventually([&] { return hasExchange(victim); }));
  kill(victim, SIGKILL);
  const Ended ended = program.wait();
  EXPECT_EQ(ended.exit, 1);
  EXPECT_EQ(ended.at("/error/ranks"), "[2]");
  EXPECT_EQ(occurrences(ended.err, "rank 2"), 1) << ended.err;
}

TEST(Nodes, ThatOnlyAVariableAskedForAreNotCertifiedBySimulation) {
  const Ended ended = run(kProbe, {{"NUM_NODES", "3"}, {"GPUS_PER_NODE", "1"}});
  EXPECT_EQ(ended.exit, 2);
  EXPECT_EQ(ended.at("/node_sizes"), "[1,1,1]");
  EXPECT_EQ(run(kProbe, {{"NUM_NODES", "4"}, {"NNODES", "2"}}).exit, 64);
}

TEST(TimeLimit, CoversReadingTheInput) {
  const TempFile pipe;
  unlink(pipe.path().c_str());
  ASSERT_EQ(mkfifo(pipe.path().c_str(), 0600), 0);
  const Ended ended = run(kProbe + " --time-limit 0.2 --routing " + pipe.path());
  EXPECT_EQ(ended.exit, 1);
  EXPECT_TRUE(contains(ended.at("/error/message"), "still being read"));
}

TEST(TimeLimit, CoversTheRendezvous) {
  const Ended ended = run(kProbe + " --time-limit 0.2", launched(0, 2, freePort()));
  EXPECT_EQ(ended.exit, 1);
  EXPECT_EQ(ended.at("/verdict"), "FAIL");
  EXPECT_TRUE(contains(ended.at("/error/message"), "time limit of 0.2 s"));
}

TEST(Launcher, AllRanksGiveTheSameVerdictAndTheLocalDigest) {
  const auto interleaved = [](int rank) {
    return Variables{{"CROSSDOCK_NODE", rank == 1 ? "b" : "a"}, {"NNODES", "2"}};
  };
  const Ended job = endOf(launch(kProbe, interleaved), 0);
  EXPECT_EQ(job.at("/node_sizes"), "[2,1]");
  EXPECT_EQ(job.at("/digest"), run(kProbe + " --ranks 3").at("/digest"));
  EXPECT_EQ(occurrences(job.err, ": PASS"), 2);
  endOf(launch(kProbe + " --reduction nested --require-provider tcp", interleaved), 0);
}

TEST(Launcher, OtherNodesThanWereAskedForDoNotPass) {
  const Ended fewer = endOf(launch(kProbe, [](int) { return Variables{{"NNODES", "3"}}; }), 1);
  EXPECT_TRUE(contains(fewer.at("/problems/0"), "NNODES asks for 3 nodes, but the ranks form 1"));
  const auto oneOdd = [](int rank) { return Variables{{"GPUS_PER_NODE", rank == 2 ? "8" : "3"}}; };
  EXPECT_TRUE(contains(endOf(launch(kProbe, oneOdd), 1).at("/problems/0"), "asks for 8 ranks, but node 0 has 3"));
  EXPECT_TRUE(contains(endOf(launch(kEndless, oneOdd), 1).at("/error/message"), "asks for 8 ranks"));
}

TEST(Launcher, DomainsDoNotCountAsMachines) {
  const auto split = [](int) { return Variables{{"NNODES", "1"}, {"CROSSDOCK_RANKS_PER_DOMAIN", "2"}}; };
  EXPECT_EQ(endOf(launch(kProbe, split), 0).at("/node_sizes"), "[2,1]");
}

TEST(Launcher, NamesTheRankAndTheSettingThatDiffer) {
  const Ended job = endOf(launch(kProbe, [](int rank) { return Variables{{"EP_TOPK", rank == 0 ? "4" : ""}}; }), 1);
  EXPECT_EQ(occurrences(job.err, "disagree about topk: rank 0 has 4 (EP_TOPK), but rank 1 has 8 (default)"), 1);
  EXPECT_EQ(job.at("/error/ranks"), "[0]");
}

TEST(Launcher, BadInputOnOneRankStopsAll) {
  const Ended job = endOf(launch(kProbe, [](int rank) { return Variables{{"EP_TOPK", rank == 2 ? "x" : ""}}; }), 64);
  EXPECT_TRUE(contains(job.at("/error/message"), R"(rank 2: EP_TOPK is "x")"));
}

TEST(Launcher, ADeathIsToldOnce) {
  std::deque<Program> ranks = launch(kEndless);
  ASSERT_TRUE(eventually([&] { return hasExchange(ranks.back().pid()); }));
  ranks.pop_back();
  const Ended job = endOf(std::move(ranks), 1);
  EXPECT_EQ(job.at("/error/ranks"), "[2]");
  EXPECT_EQ(occurrences(job.err, job.at("/error/message")), 1) << job.err;
  EXPECT_TRUE(contains(job.err, "rank 1 stops because rank 2 exited; rank 0 prints the cause"));
}

TEST(Launcher, FlagsWinOnlyWhereNoOtherProcessBelongsToTheJob) {
  const std::string local = kProbe + " --ranks 2";
  EXPECT_EQ(run(local, launched(0, 1, freePort())).at("/ranks"), "2");
  EXPECT_EQ(run(local, {{"RANK", "0"}, {"WORLD_SIZE", "1"}}).exit, 0);
  EXPECT_EQ(run(local, launched(0, 4, freePort())).exit, 64);
  EXPECT_EQ(run(local, {{"RANK", "0"}, {"WORLD_SIZE", "3"}}).exit, 64);
}

TEST(Speaker, IsTheSameForAllWhoFindAFault) {
  for (const int finder : {2, 3}) EXPECT_EQ(speakerFor({ErrorCode::kRankGone, "", {0, 1}, finder}, finder, 4), 2);
  EXPECT_EQ(speakerFor({ErrorCode::kLinkDown, "", {1, 3}, 3}, 0, 4), 3);
  EXPECT_EQ(speakerFor({ErrorCode::kOutOfMemory, "", {2}}, 1, 4), 2);
  EXPECT_EQ(speakerFor({ErrorCode::kSystem, ""}, 1, 4), 1);
}

}  // namespace
}  // namespace crossdock::tools
