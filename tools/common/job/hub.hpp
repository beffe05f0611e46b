#pragma once

#include <list>
#include <memory>
#include <optional>
#include <string>
#include <thread>
#include <vector>

#include "common/job/sockets.hpp"

namespace crossdock::tools::job {

/// The centre of the star: a thread in rank 0's process that admits ranks and runs their all-gathers. Being a thread,
/// it answers strangers and names late ranks while rank 0 itself is busy. The first failure is final.
class Hub {
 public:
  /// Makes sure that this process may hold a socket per rank, or throws kSystem with the remedy.
  static void reserveDescriptors(int ranks);

  /// `own` is rank 0's hello, which others must match, and `toRankZero` the hub's end of its connection.
  Hub(hooks::Descriptor listener, Address address, Hello own, hooks::Descriptor toRankZero);
  /// Returns promptly once rank 0's end of its connection is closed.
  ~Hub() { thread_.join(); }
  Hub(const Hub&) = delete;
  Hub& operator=(const Hub&) = delete;

 private:
  struct Seat {
    Connection connection;
    std::string process;  ///< Empty until the rank is admitted.
    std::optional<std::string> offer;

    [[nodiscard]] bool taken() const { return !process.empty(); }
    [[nodiscard]] bool gone() const { return taken() && !connection.open(); }
  };

  void serve();
  void step();
  void acceptVisitors();
  void hearVisitor(Connection& visitor);
  [[nodiscard]] std::optional<Error> objectionTo(const Hello& hello);
  bool hearRank(int rank);
  void judgeRound();
  void finishRound();
  void timeOut();
  void fail(const Error& error);
  void broadcast(std::string frame);
  [[nodiscard]] std::string stage() const;
  template <typename Predicate>
  [[nodiscard]] std::vector<int> ranksWhere(Predicate predicate) const;

  hooks::Descriptor listener_;
  const Address address_;
  const Hello own_;
  std::vector<Seat> seats_;
  std::list<Connection> visitors_;  ///< Not yet admitted; oldest first.
  std::string lastRefusal_;
  std::optional<Error> failure_;

  int round_ = 0;  ///< Round 0 gathers nothing: it ends when all ranks have joined.
  Deadline deadline_ = Deadline::max();
  hooks::Clock::duration patience_{};  ///< Of the rank that set the deadline.
  /// Rank 0 hears last, because its process may exit on hearing, and take the hub with it.
  std::shared_ptr<const std::string> heldForRankZero_;
  Deadline flushDeadline_ = Deadline::max();

  std::thread thread_;
};

}  // namespace crossdock::tools::job
