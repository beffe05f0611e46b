#pragma once

#include <gmock/gmock.h>
#include <netinet/in.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <future>
#include <numeric>
#include <thread>

#include "common/job/rendezvous.hpp"
#include "support/errors.hpp"

namespace crossdock::tools::job {

/// Long enough that reaching it is a failure, even on a loaded machine.
inline constexpr double kAmpleSeconds = 30;

/// A forked process, killed when this goes. Fork before starting any thread.
class Child {
 public:
  /// The exit status is 0 if `body` returns true.
  explicit Child(const std::function<bool()>& body) : pid_(fork()) {
    if (pid_ != 0) return;
    try {
      _exit(body() ? 0 : 1);
    } catch (const Error& error) {
      std::fprintf(stderr, "%s\n", error.what());
      _exit(2);
    }
  }
  ~Child() {
    if (pid_ > 0 && kill(pid_, SIGKILL) == 0) wait();
  }
  Child(const Child&) = delete;
  Child& operator=(const Child&) = delete;

  int wait() {
    int status = -1;
    waitpid(std::exchange(pid_, 0), &status, 0);
    return status;
  }
  void awaitStop() const { waitpid(pid_, nullptr, WUNTRACED); }

 private:
  pid_t pid_;
};

template <typename Body>
auto inBackground(Body body) {
  return std::async(std::launch::async, std::move(body));
}

using test::errorOf;

MATCHER_P3(IsError, code, ranks, words, "") {
  *result_listener << "code " << static_cast<int>(arg.code()) << ", ranks " << testing::PrintToString(arg.ranks())
                   << ": " << arg.what();
  return arg.code() == code && arg.ranks() == ranks && std::string_view(arg.what()).find(words) != std::string::npos;
}

/// Whether an all-gather of the ranks' own numbers comes back in order.
inline bool gathersRanks(const Group& group) {
  std::vector<int> all(group.size, -1);
  std::vector<int> expected(group.size);
  std::iota(expected.begin(), expected.end(), 0);
  group.allGather(&group.rank, sizeof group.rank, all.data());
  return all == expected;
}

class Rendezvous : public testing::Test {
 protected:
  /// A socket that is bound but not listening keeps other programs off the port, and still lets the hub have it.
  Rendezvous() : reservation_(socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0)) {
    const int on = 1;
    setsockopt(reservation_.get(), SOL_SOCKET, SO_REUSEADDR, &on, sizeof on);
    sockaddr_in own{AF_INET, 0, {htonl(INADDR_LOOPBACK)}, {}};
    socklen_t size = sizeof own;
    EXPECT_EQ(bind(reservation_.get(), reinterpret_cast<sockaddr*>(&own), size), 0);
    getsockname(reservation_.get(), reinterpret_cast<sockaddr*>(&own), &size);
    address_ = {"127.0.0.1", ntohs(own.sin_port)};
  }

  [[nodiscard]] Invitation invite(int rank, int ranks, double timeoutSeconds = kAmpleSeconds) const {
    return {address_, "the-secret", "the job", rank, ranks, timeoutSeconds};
  }
  [[nodiscard]] std::future<bool> startRank(int rank, int ranks) const {
    return inBackground([=, this] { return gathersRanks(meet(invite(rank, ranks))); });
  }
  /// All ranks of a job, joined.
  [[nodiscard]] std::vector<Group> assemble(int ranks, double timeoutSeconds = kAmpleSeconds) const {
    std::vector<std::future<Group>> joining(ranks);
    for (int rank = 0; rank < ranks; ++rank) {
      joining[rank] = inBackground([=, this] { return meet(invite(rank, ranks, timeoutSeconds)); });
    }
    std::vector<Group> groups(ranks);
    for (int rank = 0; rank < ranks; ++rank) groups[rank] = joining[rank].get();
    return groups;
  }

  /// A raw connection to the hub, once it listens.
  [[nodiscard]] Connection dialHub() const {
    const Deadline deadline = base::Clock::now() + base::fromSeconds(kAmpleSeconds);
    std::string obstacle;
    Connection connection;
    while (!(connection = Connection(connectTo(address_, deadline, obstacle))).open() &&
           base::Clock::now() < deadline) {
      std::this_thread::sleep_for(std::chrono::milliseconds(2));
    }
    return connection;
  }
  /// A raw connection that has been admitted as `rank`.
  [[nodiscard]] Connection sitDown(int rank, int ranks) const {
    Connection connection = dialHub();
    const Invitation as = invite(rank, ranks);
    connection.send(FrameKind::kHello,
                    encodeHello({digestOf(as.token), digestOf(as.jobId), as.version, rank, ranks, "a puppet"}));
    EXPECT_TRUE(await(connection, FrameKind::kWelcome));
    return connection;
  }
  /// Skips to the next frame of this kind. Returns false if the connection ends first.
  static bool await(Connection& connection, FrameKind kind) {
    while (true) {
      while (const auto frame = connection.next(kMaxResultBytes)) {
        if (frame->kind == kind) return true;
      }
      pollfd interest = connection.interest();
      if (!connection.open() || !pollUntil({&interest, 1}, base::Clock::now() + base::fromSeconds(kAmpleSeconds))) {
        return false;
      }
      connection.exchangeBytes();
    }
  }

  base::Descriptor reservation_;
  Address address_;
};

}  // namespace crossdock::tools::job
