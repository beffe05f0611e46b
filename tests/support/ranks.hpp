#pragma once

// Runs the body of a test as several ranks.

#include <functional>
#include <iosfwd>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "support/host_exchange.hpp"

namespace crossdock::test {

class Board;

/// The ranks to start, and how.
struct Cluster {
  std::vector<int> nodeOfRank{0};
  std::string iface = "lo";
  /// Runs in each rank before the body, for instance to enter a network namespace.
  std::function<void(int rank)> setUp{};
  /// The ranks are threads of one child process, so that ThreadSanitizer sees them all. They cannot die or freeze.
  bool asThreads = false;
  double watchdogSeconds = 240;

  /// Nodes of consecutive ranks, with these sizes.
  [[nodiscard]] static Cluster of(const std::vector<int>& nodeSizes);
  /// Rank r is on node r % nodes.
  [[nodiscard]] static Cluster interleaved(int ranks, int nodes);

  [[nodiscard]] int size() const { return static_cast<int>(nodeOfRank.size()); }
  [[nodiscard]] int nodes() const;
  [[nodiscard]] std::vector<int> everyone() const;
  [[nodiscard]] std::vector<int> allBut(const std::vector<int>& ranks) const;
};

/// A letter per rank for its node: "AAB".
std::ostream& operator<<(std::ostream& out, const Cluster& cluster);

/// One rank's view of the test. Nothing here uses the library, so it works while an exchange is broken.
class Rank {
 public:
  Rank(const Cluster& cluster, Board& board, int rank) : cluster_(cluster), board_(board), rank_(rank) {}

  [[nodiscard]] int rank() const { return rank_; }
  [[nodiscard]] int size() const { return cluster_.size(); }
  [[nodiscard]] const Cluster& cluster() const { return cluster_; }

  [[nodiscard]] Group group() { return group(cluster_.everyone()); }
  /// `members` includes this rank; their places in it are their ranks in the group.
  [[nodiscard]] Group group(const std::vector<int>& members);
  /// This rank's node and interface, one thread, no log, and a timeout that a loaded machine does not reach.
  /// If the tests run on GPUs, ranks take the visible ones in turn.
  [[nodiscard]] ExchangeOptions options(int experts) const;
  [[nodiscard]] HostExchange exchange(int experts) { return {group(), options(experts)}; }

  /// Collective among `members`. Throws if one of them has ended.
  std::vector<std::string> gather(std::string_view mine, const std::vector<int>& members);
  std::vector<std::string> gather(std::string_view mine) { return gather(mine, cluster_.everyone()); }
  void sync(const std::vector<int>& members) { gather({}, members); }
  void sync() { gather({}); }
  /// Publishes a note, once per key. It outlives this rank.
  void post(std::string_view key, std::string_view value = {});
  /// Waits for `rank`'s note. Throws if that rank ends without it.
  std::string await(int rank, std::string_view key);
  /// What runRanks() returns for this rank.
  void setResult(std::string_view value);

  /// SIGKILL, expected by the parent.
  [[noreturn]] void die();
  void kill(int rank);
  /// A clean exit that destroys nothing.
  [[noreturn]] void exitNow();
  /// SIGSTOP until resume(). Safe in a signal handler. A rank left frozen is killed once the others have ended.
  void freeze();
  void resume(int rank);
  void awaitFrozen(int rank);
  void awaitEnd(int rank);
  /// When `rank` was last killed or frozen, on the clock of now().
  [[nodiscard]] double faultTime(int rank) const;

 private:
  const Cluster& cluster_;
  Board& board_;
  int rank_;
  std::map<std::vector<int>, int> rounds_;
};

/// Forks a process per rank and waits for them all. Their GoogleTest failures, exceptions, crashes, sanitizer reports
/// and hangs fail the calling test. Returns each rank's result, empty if it set none.
std::vector<std::string> runRanks(const Cluster& cluster, const std::function<void(Rank&)>& body);

/// The user's settings must not steer a test, least of all off loopback. Those that name a library stay.
void forgetUserSettings();

/// Seconds on a steady clock that all processes share.
[[nodiscard]] double now();
void sleepSeconds(double seconds);
/// Polls `condition`, and says whether it came true in time.
[[nodiscard]] bool eventually(const std::function<bool()>& condition, double seconds = 60);

}  // namespace crossdock::test
