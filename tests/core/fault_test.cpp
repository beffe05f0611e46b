// Deaths, delays, cut links and interrupts end in an error that names their cause.

#include <unistd.h>

#include <algorithm>
#include <atomic>

#include "core/faults.hpp"

namespace crossdock::test {
namespace {

void expectDeathNoticed(Rank& rank, RoundTrip& trip, int victim) {
  const Error error = firstErrorOf(trip);
  EXPECT_LT(now() - rank.faultTime(victim), kLatestDeathNotice);
  expectError(error, ErrorCode::kRankGone, {victim}, {rankName(victim)});
  // The exchange stays broken, for the same reason.
  expectError(errorOf([&] { trip.dispatch(); }), ErrorCode::kRankGone, {victim});
}

/// The survivors leave as soon as they have their error, as real jobs do, and must not blame each other for that.
void killAt(const Cluster& cluster, int victim, const Moment& moment) {
  SCOPED_TRACE(testing::Message() << "rank " << victim << " dies in " << moment);
  runRanks(cluster, [&](Rank& rank) {
    Tripwire tripwire;
    HostExchange exchange = warmExchange(rank, rank.size());
    RoundTrip trip(exchange, allToAll(rank.size()));
    if (rank.rank() == victim) faultAt(tripwire, moment, trip, [&] { rank.die(); });
    expectDeathNoticed(rank, trip, victim);
  });
}

ON_EVERY_WIRE(Death);

TEST_P(Death, H18InAnyPhaseIsNamedByAllTheOthers) {
  sideBySide(std::ssize(everyMoment()), [](int turn) { killAt(cluster(4), turn % 4, everyMoment()[turn]); });
}

TEST_P(Death, OfTheOnlyRankOfANodeIsNamedToo) {
  killAt(cluster(3), 2, {CallKind::kDispatch, Phase::kHeaders});
  killAt(cluster(2), 0, {CallKind::kCombine, Phase::kRows});
}

TEST_P(Death, IsNoticedByRanksThatAlreadySleep) {
  run(3, [](Rank& rank) {
    HostExchange exchange = warmExchange(rank, 3);
    RoundTrip trip(exchange, allToAll(3));
    if (rank.rank() == 2) {
      sleepSeconds(0.3);
      rank.die();
    }
    expectDeathNoticed(rank, trip, 2);
  });
}

TEST_P(Death, IsNoticedThoughTheRankFrozeFirstAndOwesAnAnswer) {
  run(2, [](Rank& rank) {
    HostExchange exchange = warmExchange(rank, 2);
    RoundTrip trip(exchange, allToAll(2));
    if (rank.rank() == 1) rank.freeze();
    rank.awaitFrozen(1);
    const auto pending = trip.dispatchAsync();
    sleepSeconds(0.6);
    rank.kill(1);
    expectError(errorOf([&] { pending.wait(); }), ErrorCode::kRankGone, {1});
    EXPECT_LT(now() - rank.faultTime(1), 10);
  });
}

TEST_P(Death, IsNoticedThoughAForkedChildLivesOn) {
  for (const int victim : {1, 2}) {
    run(3, [&](Rank& rank) {
      HostExchange exchange = warmExchange(rank, 3);
      RoundTrip trip(exchange, allToAll(3));
      if (rank.rank() == victim) {
        if (fork() != 0) rank.die();
        alarm(120);
        rank.awaitEnd(0);
        _exit(0);
      }
      expectDeathNoticed(rank, trip, victim);
      rank.sync(rank.cluster().allBut({victim}));
    });
  }
}

TEST_P(Death, AClosedExchangeCountsAsOne) {
  run(3, [](Rank& rank) {
    std::optional exchange(warmExchange(rank, 3));
    if (rank.rank() == 2) {
      exchange.reset();
    } else {
      expectError(errorOf([&] { exchange->barrier(); }), ErrorCode::kRankGone, {2}, {"rank 2"});
    }
    rank.sync();
  });
}

ON_EVERY_WIRE(Lateness);

TEST_P(Lateness, H16IsNamedWithTheCallItsNumberAndThePhase) {
  run(4, [](Rank& rank) {
    HostExchange exchange = rank.exchange(4);
    for (int call = 0; call < 40; ++call) exchange.barrier();
    RoundTrip trip(exchange, allToAll(4));
    rank.sync();
    exchange.setTimeout(kShortTimeout);
    if (rank.rank() != 2) {
      const double start = now();
      const Error error = errorOf([&] { trip.dispatch(); });
      const double waited = now() - start;
      EXPECT_TRUE(waited > kShortTimeout / 2 && waited < kLatestError) << waited;
      expectError(error, ErrorCode::kTimeout, {2},
                  {"rank 2", "late", "dispatch", "41", std::string(nameOf(Phase::kHeaders))});
      EXPECT_TRUE(error.reporter() >= 0 && error.reporter() != 2) << error.reporter();
    }
    rank.sync();
    EXPECT_TRUE(errorOf([&] { trip.dispatch(); }).breaksExchange());
    rank.sync();
  });
}

TEST_P(Lateness, H17IsCountedUntilTheTimeoutIsLowered) {
  run(3, [](Rank& rank) {
    Tripwire tripwire;
    HostExchange exchange = warmExchange(rank, 3, 30);
    RoundTrip trip(exchange, allToAll(3));
    const std::vector<double> before = exchange.statistics().waitSeconds;
    rank.sync();
    tripwire.makeLate(rank, 2, CallKind::kDispatch, 0.6);
    trip.run();
    if (rank.rank() != 2) {
      const std::vector<double> after = exchange.statistics().waitSeconds;
      EXPECT_GT(after[2] - before[2], 0.3);
      EXPECT_LT(after[1 - rank.rank()] - before[1 - rank.rank()], 0.3);
    }
    rank.sync();
    exchange.setTimeout(kShortTimeout);
    EXPECT_EQ(exchange.timeoutSeconds(), kShortTimeout);
    if (rank.rank() != 2) expectError(errorOf([&] { trip.dispatch(); }), ErrorCode::kTimeout, {2}, {"late"});
    rank.sync();
  });
}

TEST_P(Lateness, OfSeveralRanksNamesThemAll) {
  run(4, [](Rank& rank) {
    HostExchange exchange = warmExchange(rank, 4, kShortTimeout);
    if (rank.rank() % 2 == 0) expectError(errorOf([&] { exchange.barrier(); }), ErrorCode::kTimeout, {1, 3});
    rank.sync();
  });
}

TEST_P(Lateness, AnIdleExchangeNeverTimesOut) {
  run(3, [](Rank& rank) {
    HostExchange exchange = warmExchange(rank, 3, kShortTimeout);
    sleepSeconds(1.2 * kShortTimeout);
    rank.sync();
    expectUsable(exchange);
  });
}

/// Those who wait for a rank that itself waits for the victim must still name the victim.
void freezeAt(const Cluster& cluster, int victim, const Moment& moment) {
  SCOPED_TRACE(testing::Message() << "rank " << victim << " freezes in " << moment);
  runRanks(cluster, [&](Rank& rank) {
    Tripwire tripwire;
    HostExchange exchange = warmExchange(rank, rank.size(), kShortTimeout);
    RoundTrip trip(exchange, allToAll(rank.size()));
    if (rank.rank() == victim) faultAt(tripwire, moment, trip, [&] { rank.freeze(); });
    const Error error = firstErrorOf(trip);
    EXPECT_LT(now() - rank.faultTime(victim), kLatestError);
    expectError(error, ErrorCode::kTimeout, {victim}, {rankName(victim)});
  });
}

TEST(Freezing, OnOneNodeIsNamedByAllTheOthers) {
  freezeAt(Cluster::of({3}), 0, {CallKind::kDispatch, Phase::kRows});
  freezeAt(Cluster::of({3}), 1, {CallKind::kCombine, Phase::kStaging});
}

TEST(Freezing, InAnyPhaseIsNamedAcrossNodes) {
  sideBySide(std::ssize(everyMoment()), [](int turn) {
    freezeAt(overChaos(Cluster::of({2, 2, 1})), turn % 5, everyMoment()[turn]);
  });
  freezeAt(Cluster::of({2, 1}), 2, {CallKind::kDispatch, Phase::kRows});
}

TEST(Silence, OfADeadNodeWhoseFabricSaysNothingEndsAtTheDeadline) {
  runRanks(overChaos(Cluster::of({2, 1}), {.maxDelayPolls = kBriefDelay, .reportsDeaths = false}), [](Rank& rank) {
    HostExchange exchange = warmExchange(rank, 3, kShortTimeout);
    if (rank.rank() == 2) rank.die();
    const Error error = errorOf([&] { exchange.barrier(); });
    EXPECT_LT(now() - rank.faultTime(2), kLatestError);
    expectError(error, error.code() == ErrorCode::kRankGone ? ErrorCode::kRankGone : ErrorCode::kTimeout, {2});
  });
}

TEST(CutLink, H16IsNamedByItsEnds) {
  for (const Cluster& cluster : {Cluster::of({1, 1, 1, 1}), Cluster::of({2, 2})}) {
    runRanks(overChaos(cluster), [](Rank& rank) {
      HostExchange exchange = warmExchange(rank, 4, kShortTimeout);
      RoundTrip trip(exchange, allToAll(4));
      if (rank.rank() == 2) static_cast<ChaosFabric&>(*engine::hooks().fabric).dropWritesTo(0);
      rank.sync();
      const double start = now();
      const Error error = firstErrorOf(trip);
      EXPECT_LT(now() - start, kLatestError);
      expectError(error, ErrorCode::kLinkDown, {0, 2}, {"0", "2"});
      rank.sync();
    });
  }
}

ON_EVERY_WIRE(Interrupt);

TEST_P(Interrupt, EndsTheWaitAndTellsTheOthers) {
  run(4, [](Rank& rank) {
    std::atomic<int> questionsLeft = INT32_MAX;
    ExchangeOptions options = rank.options(4);
    options.interrupted = [&] { return --questionsLeft < 0; };
    HostExchange exchange(rank.group(), options);
    expectUsable(exchange);
    rank.sync();
    if (rank.rank() == 1) questionsLeft = 3;
    if (rank.rank() == 3) rank.await(1, "interrupted");
    const double start = now();
    const Error error = errorOf([&] { expectUsable(exchange); });
    rank.post("interrupted");
    EXPECT_LT(now() - start, kLatestDeathNotice);
    expectError(error, ErrorCode::kInterrupted, {1}, {"rank 1"});
    EXPECT_EQ(error.reporter(), 1);

    questionsLeft = INT32_MAX;
    EXPECT_EQ(exchange.shrink(), rank.cluster().everyone());
    expectUsable(exchange);
  });
}

}  // namespace
}  // namespace crossdock::test
