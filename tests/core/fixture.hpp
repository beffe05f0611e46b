#pragma once

#include <gtest/gtest.h>

#include <cstdint>
#include <functional>
#include <string>
#include <vector>

#include "crossdock/exchange.hpp"
#include "engine/hooks.hpp"
#include "support/chaos_fabric.hpp"
#include "support/errors.hpp"
#include "support/ranks.hpp"
#include "support/round_trip.hpp"
#include "support/tripwire.hpp"
#include "support/values.hpp"

#define EXPECT_SAME_BITS(actual, expected) EXPECT_EQ(::crossdock::test::difference(actual, expected), "")

namespace crossdock::test {

using protocol::CallKind;
using protocol::Phase;
using Action = std::function<void()>;

inline constexpr std::size_t kMiB = std::size_t{1} << 20;
inline constexpr Layout kLayouts[] = {Layout::kExpert, Layout::kRank};

/// The timeout of tests that wait for it, and the latest that its error may come.
inline constexpr double kShortTimeout = 1;
inline constexpr double kLatestError = 2 * kShortTimeout + 1;
inline constexpr double kLatestDeathNotice = 2;

enum class Wire : std::uint8_t { kOneNode, kTcp, kChaos };
void PrintTo(Wire wire, std::ostream* out);

/// A suite whose tests run on one node, on two over libfabric's TCP, and on two over the chaos fabric.
class OnEveryWire : public testing::TestWithParam<Wire> {
 protected:
  void SetUp() override;
  /// With two nodes, the first takes the odd rank.
  [[nodiscard]] static Cluster cluster(int ranks);
  static void run(int ranks, const std::function<void(Rank&)>& body) { runRanks(cluster(ranks), body); }
  [[nodiscard]] static bool oneNode() { return GetParam() == Wire::kOneNode; }
};

#define ON_EVERY_WIRE(Suite)                                                                   \
  using Suite = OnEveryWire; /* NOLINT(bugprone-macro-parentheses): a name */                  \
  INSTANTIATE_TEST_SUITE_P(, Suite, testing::Values(Wire::kOneNode, Wire::kTcp, Wire::kChaos), \
                           testing::PrintToStringParamName())

/// Libfabric takes longer to start than most tests to run, so the parent starts it once for all its ranks.
void preloadLibfabric();

/// Two to seven ranks, dealt at random to at least two nodes.
[[nodiscard]] Cluster randomCluster(std::uint64_t seed);
/// Fixed, unless the tests are shuffled. To try other seeds: --gtest_shuffle --gtest_repeat=N.
[[nodiscard]] std::uint64_t seedOf(int index);

/// An idle rank polls seldom, so longer delays than these would make it look frozen to a test with a short timeout.
inline constexpr int kBriefDelay = 4;
[[nodiscard]] Cluster overChaos(Cluster cluster, const ChaosOptions& options = {.maxDelayPolls = kBriefDelay});

/// Runs cases 0 to `cases` - 1, a few at a time, since they mostly wait for deadlines. Each may call runRanks().
void sideBySide(int cases, const std::function<void(int)>& runCase);

/// Makes this process nap at random as its calls change phase. Call it before building an exchange.
void delayPhases(std::uint64_t seed);

/// An exchange that has made its connections and grown its heaps, with all ranks at the same point.
[[nodiscard]] HostExchange warmExchange(Rank& rank, int experts, double timeoutSeconds = 60);

/// A batch in which every token of every rank selects every expert.
[[nodiscard]] Batch allToAll(int ranks, int tokens = 8, int hidden = 128);

/// Each of `words` must stand in the message as a whole word or phrase, in any case. "a|b" accepts either.
void expectWords(const std::string& message, const std::vector<std::string>& words);
void expectError(const Error& error, ErrorCode code, const std::vector<int>& ranks,
                 const std::vector<std::string>& words = {});
/// Collective: `action` must throw the same code, ranks and text on every rank.
Error commonErrorOf(Rank& rank, const Action& action);

[[nodiscard]] std::string rankName(int rank);

template <typename T>
[[nodiscard]] std::vector<T> vectorOf(std::span<const T> values) {
  return {values.begin(), values.end()};
}

}  // namespace crossdock::test
