#include "support/ranks.hpp"

#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <csignal>
#include <numeric>
#include <ostream>
#include <stdexcept>
#include <thread>

#include "support/board.hpp"

namespace crossdock::test {
namespace {

/// The parent's watchdog ends waits that would never finish.
void waitUntil(const std::function<bool()>& condition) {
  for (double nap = 50e-6; !condition(); nap = std::min(2 * nap, 2e-3)) sleepSeconds(nap);
}

}  // namespace

Cluster Cluster::of(const std::vector<int>& nodeSizes) {
  Cluster cluster{.nodeOfRank = {}};
  int node = 0;
  for (const int size : nodeSizes) cluster.nodeOfRank.insert(cluster.nodeOfRank.end(), size, node++);
  return cluster;
}

Cluster Cluster::interleaved(int ranks, int nodes) {
  Cluster cluster{.nodeOfRank = {}};
  for (int rank = 0; rank < ranks; ++rank) cluster.nodeOfRank.push_back(rank % nodes);
  return cluster;
}

int Cluster::nodes() const { return *std::max_element(nodeOfRank.begin(), nodeOfRank.end()) + 1; }

std::vector<int> Cluster::everyone() const {
  std::vector<int> ranks(size());
  std::iota(ranks.begin(), ranks.end(), 0);
  return ranks;
}

std::vector<int> Cluster::allBut(const std::vector<int>& ranks) const {
  std::vector<int> rest = everyone();
  for (const int rank : ranks) std::erase(rest, rank);
  return rest;
}

std::ostream& operator<<(std::ostream& out, const Cluster& cluster) {
  for (const int node : cluster.nodeOfRank) out << static_cast<char>('A' + node);
  return out;
}

Group Rank::group(const std::vector<int>& members) {
  return {.rank = static_cast<int>(std::find(members.begin(), members.end(), rank_) - members.begin()),
          .size = static_cast<int>(members.size()),
          .allGather = [this, members](const void* mine, std::size_t bytes, void* all) {
            auto* next = static_cast<char*>(all);
            for (const std::string& part : gather({static_cast<const char*>(mine), bytes}, members)) {
              if (part.size() != bytes) throw std::logic_error("the ranks gave all-gather different lengths");
              next = std::copy(part.begin(), part.end(), next);
            }
          }};
}

ExchangeOptions Rank::options(int experts) const {
  return {.numExperts = experts,
          .timeoutSeconds = 60,
          .threads = 1,
          .node = "node" + std::to_string(cluster_.nodeOfRank[rank_]),
          .iface = cluster_.iface,
          .log = [](const std::string&) {},
          .device = testsRunOnGpus ? Device::cuda(rank_ % std::max(cuda::deviceCount(), 1)) : Device::cpu()};
}

std::vector<std::string> Rank::gather(std::string_view mine, const std::vector<int>& members) {
  std::string key = "gather " + std::to_string(rounds_[members]++) + " among";
  for (const int member : members) key.append(" ").append(std::to_string(member));
  post(key, mine);
  std::vector<std::string> all;
  all.reserve(members.size());
  for (const int member : members) all.push_back(await(member, key));
  return all;
}

void Rank::post(std::string_view key, std::string_view value) { board_.append(rank_, key, value); }

std::string Rank::await(int rank, std::string_view key) {
  std::vector<std::string> values;
  waitUntil([&] {
    const bool ended = board_.state(rank).ended;
    values = board_.find(rank, key);
    return ended || !values.empty();
  });
  if (values.empty()) throw std::runtime_error("rank " + std::to_string(rank) + " ended before " + std::string(key));
  return values.front();
}

void Rank::setResult(std::string_view value) { post("result", value); }

void Rank::die() {
  kill(rank_);
  for (;;) pause();
}

void Rank::kill(int rank) {
  Board::State& state = board_.state(rank);
  waitUntil([&] { return state.pid != 0; });
  state.doomed = true;
  state.faultTime = now();
  ::kill(state.pid, SIGKILL);
}

void Rank::exitNow() {
  board_.state(rank_).finished = true;
  _exit(0);
}

void Rank::freeze() {
  board_.state(rank_).faultTime = now();
  board_.state(rank_).frozen = true;
  std::raise(SIGSTOP);
}

void Rank::resume(int rank) {
  awaitFrozen(rank);
  board_.state(rank).frozen = false;
  ::kill(board_.state(rank).pid, SIGCONT);
}

void Rank::awaitFrozen(int rank) {
  const Board::State& state = board_.state(rank);
  waitUntil([&] { return state.ended || (state.frozen && state.stopped); });
  if (state.ended) throw std::runtime_error("rank " + std::to_string(rank) + " ended instead of freezing");
}

void Rank::awaitEnd(int rank) {
  waitUntil([&] { return board_.state(rank).ended.load(); });
}

double Rank::faultTime(int rank) const { return board_.state(rank).faultTime; }

double now() { return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count(); }

void sleepSeconds(double seconds) { std::this_thread::sleep_for(std::chrono::duration<double>(seconds)); }

bool eventually(const std::function<bool()>& condition, double seconds) {
  const double deadline = now() + seconds;
  bool held = false;
  waitUntil([&] {
    held = condition();
    return held || now() > deadline;
  });
  return held;
}

}  // namespace crossdock::test
