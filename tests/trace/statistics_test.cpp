// The slowest rank, and the profile.

#include <gmock/gmock.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <random>
#include <set>

#include "engine/standings.hpp"
#include "support/tripwire.hpp"

namespace crossdock::test {
namespace {

using testing::Each;

constexpr int kExperts = 7;
constexpr int kTopk = 3;

/// Any rank can work out any other's. Ranks differ in their number of tokens, and slots may be empty or repeat.
Tensor idsOf(int rank) {
  std::mt19937 random(rank);
  Tensor ids = Tensor::empty(DType::kInt32, 5 + 9 * rank, kTopk);
  std::generate_n(ids.row<int>(0), ids.rows * kTopk, [&] { return static_cast<int>(random() % (kExperts + 1)) - 1; });
  return ids;
}

void roundTrip(Exchange& exchange, Layout layout = Layout::kExpert) {
  const Tensor ids = idsOf(exchange.rank());
  const Tensor x = Tensor::empty(DType::kFP32, ids.rows, 8);
  std::memset(x.data, 0, x.rows * x.rowBytes());
  const Dispatched got = exchange.dispatch(x, ids, {.layout = layout});
  exchange.combine(got.rows, got.route);
}

TEST(SlowestRank, IsNamedByAllRanksAndByItself) {
  for (const Cluster& cluster : {Cluster::of({3}), Cluster::of({1, 2})}) {
    const auto lags = runRanks(cluster, [](Rank& rank) {
      Tripwire tripwire;
      Exchange exchange(rank.group(), rank.options(kExperts));
      EXPECT_EQ(exchange.statistics().slowestRank, std::nullopt) << "set-up does not count";
      // The others wait a while for rank 2 and longer for rank 0, which therefore waits for rank 2 alone.
      for (const auto& [late, seconds] : {std::pair{2, 0.02}, {0, 0.5}}) {
        rank.sync();
        tripwire.makeLate(rank, late, protocol::CallKind::kBarrier, seconds);
        exchange.barrier();
      }
      exchange.barrier();
      const Statistics totals = exchange.statistics();
      EXPECT_EQ(totals.slowestRank, 0);
      EXPECT_GT(totals.slowestLagSeconds, 0.1);
      rank.setResult(std::to_string(totals.slowestLagSeconds));
      rank.sync();
    });
    EXPECT_THAT(lags, Each(lags.front()));
  }
}

TEST(SlowestRank, IsNeverOneThatIsMaskedOrSendsNonsense) {
  engine::Standings standings(5);
  int rank = 0;
  for (const float waited : {9.0F, 0.0F, std::nanf(""), 2.0F, 5.0F}) standings.hear(rank++, waited);
  Statistics totals;
  standings.nameSlowest({1}, totals);
  EXPECT_EQ(totals.slowestRank, 3);
  EXPECT_EQ(totals.slowestLagSeconds, 3);
}

TEST(Profile, HoldsTheRowsOfExactlyTheCallsThatItWasOnFor) {
  runRanks(Cluster::of({2, 1}), [](Rank& rank) {
    Exchange exchange(rank.group(), rank.options(kExperts));
    roundTrip(exchange);
    EXPECT_FALSE(exchange.isProfiling());
    EXPECT_TRUE(exchange.statistics().profile.phases.empty());
    exchange.setProfiling(true);
    roundTrip(exchange, Layout::kExpert);
    roundTrip(exchange, Layout::kRank);
    exchange.setProfiling(false);
    roundTrip(exchange);

    std::vector<std::int64_t> expected(rank.size());
    for (int source = 0; source < rank.size(); ++source) {
      const Tensor ids = idsOf(source);
      for (std::int64_t token = 0; token < ids.rows; ++token) {
        const auto slots = std::count_if(ids.row<int>(token), ids.row<int>(token) + kTopk, [&](int expert) {
          return expert >= 0 && exchange.placement().rankOf(expert) == rank.rank();
        });
        expected[source] += slots + (slots > 0 ? 1 : 0);
      }
    }
    const Profile profile = exchange.statistics().profile;
    EXPECT_EQ(profile.calls, 4);
    EXPECT_EQ(profile.rowsFrom, expected);
    rank.sync();
  });
}

TEST(Profile, ChargesAWaitToItsPhaseAndToTheLateRank) {
  runRanks(Cluster::of({2}), [](Rank& rank) {
    Tripwire tripwire;
    Exchange exchange(rank.group(), rank.options(kExperts));
    exchange.setProfiling(true);
    tripwire.makeLate(rank, 1, protocol::CallKind::kDispatch, 0.4);
    const double start = now();
    roundTrip(exchange);
    const double elapsed = now() - start;

    const Profile profile = exchange.statistics().profile;
    double spent = 0;
    double waited = 0;
    std::set<std::string> names;
    for (const PhaseTime& each : profile.phases) {
      EXPECT_LE(each.waitSeconds, each.seconds);
      spent += each.seconds;
      waited += each.waitSeconds;
      names.insert(each.call + ' ' + each.phase);
      if (rank.rank() == 0 && each.call == "dispatch" && each.phase == "headers") {
        EXPECT_GT(each.waitSeconds, 0.1);
      }
    }
    EXPECT_THAT(names,
                testing::IsSupersetOf({"dispatch prepare", "dispatch headers", "dispatch rows", "combine rows"}));
    EXPECT_LE(spent, elapsed);
    EXPECT_NEAR(profile.waitSeconds[1 - rank.rank()], waited, 1e-6);
    EXPECT_EQ(profile.waitSeconds[rank.rank()], 0);
    rank.sync();
  });
}

}  // namespace
}  // namespace crossdock::test
