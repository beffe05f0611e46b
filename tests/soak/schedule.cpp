#include "soak/schedule.hpp"

#include <algorithm>
#include <sstream>

namespace crossdock::test::soak {
namespace {

constexpr std::int64_t kCallsPerRound = 4000;
constexpr std::array kWires{Wire::kOneNode, Wire::kTcp, Wire::kChaos};

int takeAny(Random& random, std::vector<int>& seats) {
  const int seat = seats[random.next() % seats.size()];
  std::erase(seats, seat);
  return seat;
}

Cluster drawCluster(Random& random, Wire wire, int seats) {
  Cluster cluster;
  while (cluster.size() < seats) {
    const bool needsSecondNode = cluster.size() == seats - 1 && cluster.nodes() == 1;
    cluster.nodeOfRank.push_back(wire == Wire::kOneNode ? 0 : needsSecondNode ? 1 : random.between(0, cluster.nodes()));
  }
  return cluster;
}

Stage drawStage(Random& random) {
  Stage stage{.seed = random.next()};
  if (random.oneIn(3)) stage.scale = Scale::kSmall;
  if (random.oneIn(8)) stage.scale = random.pick({Scale::kWideRows, Scale::kManyTokens, Scale::kLargeBatches});
  stage.recovery = random.pick({Recovery::kShrink, Recovery::kShrink, Recovery::kShrinkToList, Recovery::kRebuild});
  return stage;
}

Round drawRound(Random& random, Wire wire, int kills) {
  Round round{.seed = random.next(), .wire = wire};
  const int bystanders = random.pick({0, 0, 0, 1, 1, 2, random.between(0, kMaxSeats)});
  round.cluster = drawCluster(random, wire, std::min(kVeterans + kills + bystanders, kMaxSeats));
  round.threads = random.pick({1, 1, 3});
  round.napOneIn = random.pick({0, 0, 500, 10});
  std::vector<int> mortals = round.cluster.everyone();
  for (int& seat : round.veteranSeats) seat = takeAny(random, mortals);

  for (int alive = round.cluster.size(); kills > 0;) {
    Stage& stage = round.stages.emplace_back(drawStage(random));
    const int deaths = kills > 1 && random.oneIn(3) ? 2 : 1;
    for (int death = 0; death < deaths; ++death) {
      const bool timed = random.oneIn(2);
      const int mostPhases = stage.scale <= Scale::kSmall ? 100 : 15;
      stage.kills.push_back({takeAny(random, mortals), timed, random.between(0, timed ? 20'000 : mostPhases)});
    }
    stage.masksTheDead = random.oneIn(4);
    if (2 * deaths >= alive && stage.recovery == Recovery::kShrink) stage.recovery = Recovery::kShrinkToList;
    kills -= deaths;
    alive -= deaths;
  }
  // Shrinking with nobody lost is allowed too.
  for (int more = random.pick({1, 1, 1, 2}); more > 0; --more) round.stages.push_back(drawStage(random));
  return round;
}

/// Roughly the CPU time of one call. A stage's share of the calls is the inverse, so that each takes about as long.
double costOf(const Round& round, const Stage& stage, int ranks) {
  const double rows = stage.scale == Scale::kTiny ? 1 : stage.scale == Scale::kSmall ? 8 : 600;
  const double wire = round.wire == Wire::kOneNode ? 0 : round.wire == Wire::kTcp ? 1 : 4;
  const double naps = round.napOneIn == 0 ? 0 : 100.0 / round.napOneIn;
  return (rows + wire + naps) * ranks * ranks;
}

void dealCalls(std::vector<Round>& rounds, std::int64_t calls) {
  std::vector<std::pair<Stage*, double>> shares;
  double sum = 0;
  for (Round& round : rounds) {
    int ranks = round.cluster.size();
    for (Stage& stage : round.stages) {
      shares.emplace_back(&stage, sum += 1 / costOf(round, stage, ranks));
      ranks -= static_cast<int>(stage.kills.size());
    }
  }
  std::int64_t dealt = 0;
  for (const auto& [stage, sumSoFar] : shares) {
    stage->calls = static_cast<std::int64_t>(sumSoFar / sum * static_cast<double>(calls)) - dealt;
    dealt += stage->calls;
  }
}

}  // namespace

std::vector<Round> drawRounds(std::uint64_t seed, std::int64_t calls, int kills) {
  const auto count = std::max<std::int64_t>({std::ssize(kWires), calls / kCallsPerRound, (kills + 1) / 2});
  Random random(seed);
  std::vector<int> killsOfRound(count);
  while (kills > 0) {
    int& here = killsOfRound[random.next() % count];
    if (here == 3) continue;
    ++here;
    --kills;
  }
  std::vector<Round> rounds;
  rounds.reserve(count);
  for (const int here : killsOfRound) rounds.push_back(drawRound(random, kWires[rounds.size() % kWires.size()], here));
  dealCalls(rounds, calls);
  return rounds;
}

std::string describe(const Round& round) {
  constexpr std::array kScales{"tiny", "small", "wide-row", "many-token", "large"};
  constexpr std::array kRecoveries{"shrink", "shrink to a list", "rebuild"};
  std::ostringstream text;
  text << "nodes " << round.cluster << ", wire " << testing::PrintToString(round.wire) << ", threads " << round.threads;
  if (round.napOneIn != 0) text << ", naps in 1 of " << round.napOneIn << " phases";
  for (const Stage& stage : round.stages) {
    text << "; " << stage.calls << ' ' << kScales.at(static_cast<std::size_t>(stage.scale)) << " calls";
    for (const Kill& kill : stage.kills) {
      text << ", seat " << kill.seat << " dies after " << kill.after << (kill.timed ? " us" : " phases");
    }
    if (stage.masksTheDead) text << ", masked";
    if (&stage != &round.stages.back()) text << ", " << kRecoveries.at(static_cast<std::size_t>(stage.recovery));
  }
  return text.str();
}

}  // namespace crossdock::test::soak
