// Random programs against the reference.

#include <sys/time.h>

#include <csignal>

#include "core/fixture.hpp"
#include "core/random_program.hpp"

namespace crossdock::test {
namespace {

void runPrograms(const Cluster& cluster, std::uint64_t seed, int calls, Scale scale = Scale::kSmall, int threads = 1) {
  runRanks(cluster, [&](Rank& rank) {
    if (seed % 2 == 1 && !cluster.asThreads) delayPhases(seed * 100 + rank.rank());
    ExchangeOptions options = rank.options(1);
    options.threads = threads;
    HostExchange exchange(rank.group(), options);
    EXPECT_EQ(exchange.threads(), threads);
    runRandomProgram(exchange, seed, {testsRunOnGpus ? (calls + 2) / 3 : calls, scale});
  });
}

TEST(RandomPrograms, OnOneNode) {
  int index = 0;
  for (const int ranks : {1, 2, 2, 3, 4, 5, 8}) runPrograms(Cluster::of({ranks}), seedOf(++index), 150);
}

TEST(RandomPrograms, OverTcp) {
  preloadLibfabric();
  int index = 10;
  for (const Cluster& cluster : {Cluster::of({1, 1}), Cluster::of({3, 1, 2}), Cluster::interleaved(5, 2)}) {
    runPrograms(cluster, seedOf(++index), 150);
  }
}

TEST(RandomPrograms, OverChaosOnRandomNodes) {
  for (int index = 100; index < (testsRunOnGpus ? 110 : 130) && !HasFailure(); ++index) {
    const std::uint64_t seed = seedOf(index);
    Random random(~seed);
    const ChaosOptions chaos{
        .seed = seed, .queueDepth = random.pick({1, 4, 16}), .maxDelayPolls = random.pick({2, 12})};
    runPrograms(overChaos(randomCluster(seed), chaos), seed, 30);
  }
}

ON_EVERY_WIRE(RandomProgram);

TEST_P(RandomProgram, WithRowsWiderThanAChunk) { runPrograms(cluster(3), seedOf(21), 12, Scale::kWideRows); }

TEST_P(RandomProgram, WithThousandsOfTokens) { runPrograms(cluster(4), seedOf(22), 12, Scale::kManyTokens); }

TEST_P(RandomProgram, WithLargeBatchesOnSeveralThreads) {
  runPrograms(cluster(3), seedOf(24), 8, Scale::kLargeBatches, 3);
}

TEST_P(RandomProgram, WithRanksAsThreadsOfOneProcess) {
  Cluster threads = cluster(4);
  threads.asThreads = true;
  runPrograms(threads, seedOf(26), 80);
}

TEST_P(RandomProgram, UnderAStormOfSignals) {
  run(3, [](Rank& rank) {
    // As under a profiler: with no SA_RESTART, any system call may be cut short.
    struct sigaction action {};
    action.sa_handler = [](int) {};
    sigaction(SIGALRM, &action, nullptr);
    const itimerval often{{0, 300}, {0, 300}};
    setitimer(ITIMER_REAL, &often, nullptr);
    HostExchange exchange = rank.exchange(1);
    runRandomProgram(exchange, seedOf(28), {.calls = 80});
  });
}

}  // namespace
}  // namespace crossdock::test
