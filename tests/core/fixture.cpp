#include "core/fixture.hpp"

#include <algorithm>
#include <atomic>
#include <cctype>
#include <numeric>
#include <sstream>
#include <utility>

#include "cuda/stand_in/hooks.hpp"

namespace crossdock::test {
namespace {

std::string lowerCase(std::string text) {
  for (char& letter : text) letter = static_cast<char>(std::tolower(static_cast<unsigned char>(letter)));
  return text;
}

bool hasWord(const std::string& text, const std::string& word) {
  const auto inWord = [&](std::size_t at) { return at < text.size() && std::isalnum(text[at] & 0xFF) != 0; };
  for (std::size_t at = text.find(word); at != std::string::npos; at = text.find(word, at + 1)) {
    if (!inWord(at - 1) && !inWord(at + word.size())) return true;
  }
  return false;
}

std::string describe(const Error& error) {
  std::ostringstream text;
  text << "code " << static_cast<int>(error.code()) << ", ranks {";
  for (const int rank : error.ranks()) text << ' ' << rank;
  text << " }: " << error.what();
  return text.str();
}

}  // namespace

void PrintTo(Wire wire, std::ostream* out) {
  *out << (wire == Wire::kOneNode ? "OneNode" : wire == Wire::kTcp ? "Tcp" : "Chaos");
}

Cluster OnEveryWire::cluster(int ranks) {
  if (oneNode()) return Cluster::of({ranks});
  const Cluster split = Cluster::of({ranks - ranks / 2, ranks / 2});
  return GetParam() == Wire::kChaos ? overChaos(split) : split;
}

void OnEveryWire::SetUp() {
  if (GetParam() == Wire::kTcp) preloadLibfabric();
}

void preloadLibfabric() { (void)net::systemFabric()->providers({.iface = "lo"}); }

std::uint64_t seedOf(int index) {
  return index + (GTEST_FLAG_GET(shuffle) ? 1000 * testing::UnitTest::GetInstance()->random_seed() : 0);
}

Cluster randomCluster(std::uint64_t seed) {
  Random random(seed);
  Cluster cluster{.nodeOfRank = {0}};
  for (int more = random.between(1, 6); more > 0; --more) {
    const bool needsSecondNode = more == 1 && cluster.nodes() == 1;
    cluster.nodeOfRank.push_back(needsSecondNode ? 1 : random.between(0, cluster.nodes()));
  }
  return cluster;
}

Cluster overChaos(Cluster cluster, const ChaosOptions& options) {
  cluster.setUp = [options, shared = std::make_shared<std::once_flag>()](int rank) {
    ChaosOptions mine = options;
    // Most ranks' NICs reach their GPUs. The others' rows go through host memory.
    if (testsRunOnGpus && standin::active() && rank % 3 != 1) mine.dma = standin::dma;
    // Ranks that are threads share the hooks.
    std::call_once(*shared, [&] { engine::hooks().fabric = std::make_shared<ChaosFabric>(mine); });
  };
  return cluster;
}

void sideBySide(int cases, const std::function<void(int)>& runCase) {
  runRanks(Cluster::of({std::min(cases, 3)}), [&](Rank& lane) {
    for (int index = lane.rank(); index < cases; index += lane.size()) runCase(index);
  });
}

void delayPhases(std::uint64_t seed) {
  engine::hooks().onPhase = [seed, count = std::make_shared<std::atomic<std::uint32_t>>()](CallKind, Phase) {
    Random random(seed << 32 | (*count)++);
    if (random.oneIn(8)) sleepSeconds(random.between(0, 1000) * 1e-6);
  };
}

HostExchange warmExchange(Rank& rank, int experts, double timeoutSeconds) {
  HostExchange exchange = rank.exchange(experts);
  expectUsable(exchange);
  rank.sync();
  exchange.setTimeout(timeoutSeconds);
  return exchange;
}

Batch allToAll(int ranks, int tokens, int hidden) {
  std::vector<std::int64_t> ids(ranks);
  std::iota(ids.begin(), ids.end(), 0);
  return Batch::routed({.tokens = std::vector(ranks, tokens), .hidden = hidden}, ids);
}

void expectWords(const std::string& message, const std::vector<std::string>& words) {
  for (const std::string& word : words) {
    std::istringstream choices(lowerCase(word));
    bool found = false;
    for (std::string choice; std::getline(choices, choice, '|');) found |= hasWord(lowerCase(message), choice);
    EXPECT_TRUE(found) << "\"" << word << "\" is missing from: " << message;
  }
}

void expectError(const Error& error, ErrorCode code, const std::vector<int>& ranks,
                 const std::vector<std::string>& words) {
  EXPECT_TRUE(error.code() == code && error.ranks() == ranks)
      << "got " << describe(error) << "\nand not " << describe({code, "", ranks});
  expectWords(error.what(), words);
}

Error commonErrorOf(Rank& rank, const Action& action) {
  Error error = errorOf(action);
  EXPECT_EQ(describe(error), rank.gather(describe(error))[0]);
  return error;
}

std::string rankName(int rank) { return "rank " + std::to_string(rank); }

}  // namespace crossdock::test
