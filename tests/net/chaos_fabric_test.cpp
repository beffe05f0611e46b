// Tests that pass over the chaos fabric mean little unless it really is hostile.

#include "support/chaos_fabric.hpp"

#include <gtest/gtest.h>

#include <algorithm>

#include "net/expect_error.hpp"
#include "net/traffic.hpp"

namespace crossdock::test {
namespace {

constexpr std::size_t kChaosBlock = 4096;

/// Two ranks in one process.
struct Pair {
  explicit Pair(const ChaosOptions& options = {}) : fabric(options) {
    writer = fabric.open({0, 2}, "chaos", source.bytes(), 8);
    reader = fabric.open({1, 2}, "chaos", target.bytes(), 8);
    writer->connect(std::vector<std::string>{"", reader->address()});
    reader->connect(std::vector<std::string>{writer->address(), ""});
    std::fill(source.bytes().begin(), source.bytes().end(), std::byte{1});
  }
  void post(std::uint32_t block) {
    while (!writer->post({1, block * kChaosBlock, block * kChaosBlock, kChaosBlock, block, block})) ++refusals;
  }
  void poll(int times = 1) {
    for (int i = 0; i < times; ++i) {
      writer->poll(events);
      reader->poll(events);
    }
  }

  ChaosFabric fabric;
  Region source{16 * kChaosBlock};
  Region target{16 * kChaosBlock};
  std::unique_ptr<net::Link> writer;
  std::unique_ptr<net::Link> reader;
  net::LinkEvents events;
  int refusals = 0;
};

TEST(ChaosFabric, DoesEverythingThatItThreatens) {
  int refusals = 0, reordered = 0, backwards = 0, tagFirst = 0, immediateFirst = 0;
  for (std::uint64_t seed = 0; seed < 100; ++seed) {
    Pair pair({.seed = seed});
    for (std::uint32_t block = 0; block < 4; ++block) pair.post(block);
    EXPECT_FALSE(pair.writer->post({1, 0, 0, 4, 0, 0}));
    for (int i = 0; i < 20; ++i) pair.reader->poll(pair.events);
    EXPECT_TRUE(pair.events.arrived.empty()) << "writes moved without the writer's polls";
    const net::LinkEvents& events = pair.events;
    for (int i = 0; i < 100; ++i) {
      pair.poll();
      backwards += pair.target.bytes()[0] < pair.target.bytes()[kChaosBlock - 1];
      tagFirst += events.sent.size() > events.arrived.size();
      immediateFirst += events.sent.size() < events.arrived.size();
    }
    EXPECT_EQ(events.arrived.size() + events.sent.size(), 8);
    reordered += !std::is_sorted(events.arrived.begin(), events.arrived.end());
    refusals += pair.refusals;
  }
  for (const int count : {refusals, reordered, backwards, tagFirst, immediateFirst}) EXPECT_GT(count, 0);
}

TEST(ChaosFabric, DropsOneDirectionSilently) {
  Pair pair({.refusalPercent = 0});
  pair.fabric.dropWritesTo(1);
  pair.post(3);
  ASSERT_TRUE(pair.reader->post({0, 0, 8 * kChaosBlock, 4, 77, 77}));
  pair.poll(100);
  EXPECT_EQ(pair.events.sent.size(), 2);
  EXPECT_EQ(pair.events.arrived, std::vector{77U});
  EXPECT_TRUE(pair.events.failures.empty());
}

TEST(ChaosFabric, SlowsAReceiverAndCanHideADeath) {
  Pair pair({.reportsDeaths = false, .receivePause = std::chrono::hours(1)});
  pair.post(0);
  pair.post(1);
  pair.poll(100);
  EXPECT_EQ(pair.events.arrived.size(), 1);
  pair.reader.reset();
  pair.post(2);
  for (int i = 0; i < 100; ++i) pair.writer->poll(pair.events);
  EXPECT_EQ(pair.events.sent.size(), 2);
  EXPECT_TRUE(pair.events.failures.empty());
}

TEST(ChaosFabric, OffersOnlyItsOwnProviders) {
  ChaosFabric fabric({.providers = {"efa", "tcp"}});
  EXPECT_EQ(fabric.providers({.provider = "tcp"}), std::vector<std::string>{"tcp"});
  expectError(ErrorCode::kUnavailable, "verbs", [&] { return fabric.providers({.provider = "verbs"}); });
}

TEST(ChaosFabricDeathTest, AbortsOnABreachOfTheContract) {
  Pair pair({.queueDepth = 100});
  EXPECT_DEATH(static_cast<void>(pair.writer->post({1, 0, 16 * kChaosBlock - 3, 4, 0, 0})), "outside a region");
  EXPECT_DEATH(for (std::uint32_t block = 0; block < 9; ++block) pair.post(block), "more than maxWrites");
  const auto changeTheSource = [] {
    Pair own;
    own.post(0);
    own.source.bytes()[9] = std::byte{2};
    own.poll(100);
  };
  EXPECT_DEATH(changeTheSource(), "changed the source");
}

}  // namespace
}  // namespace crossdock::test
