#include "measure/launch/local_ranks.hpp"

#include <fcntl.h>
#include <fmt/core.h>
#include <poll.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <csignal>
#include <cstdio>
#include <cstring>
#include <deque>

#include "measure/launch/cores.hpp"
#include "measure/launch/shared_board.hpp"

namespace crossdock::tools {
namespace {

using Clock = std::chrono::steady_clock;

/// How long the other ranks get to end by themselves once one has failed.
constexpr std::chrono::seconds kGrace{2};

[[noreturn]] void cannotStart(int rank) {
  throw Error(ErrorCode::kSystem,
              fmt::format("cannot start rank {}: {}; use fewer ranks, or raise `ulimit -n` and `ulimit -u`", rank,
                          std::strerror(errno)));
}

/// A rank's process, and the pipe that brings its outcome.
class Child {
 public:
  Child(int rank, const std::function<Outcome()>& work) : rank_(rank) {
    std::array<int, 2> ends{};
    if (pipe2(ends.data(), O_CLOEXEC) != 0) cannotStart(rank);
    const pid_t parent = getpid();
    pid_ = fork();
    if (pid_ == 0) live(parent, ends[1], work);
    close(ends[1]);
    pipe_ = ends[0];
    if (pid_ > 0) return;
    close(pipe_);
    cannotStart(rank);
  }
  Child(const Child&) = delete;
  Child& operator=(const Child&) = delete;
  ~Child() {
    if (!running()) return;
    kill(pid_, SIGKILL);
    reap();
  }

  [[nodiscard]] bool running() const { return pipe_ >= 0; }
  [[nodiscard]] int pipe() const { return pipe_; }

  /// Reads what has come. Returns the outcome once the process has ended.
  std::optional<Outcome> receive() {
    std::array<char, 1 << 14> block;
    const ssize_t got = read(pipe_, block.data(), block.size());
    if (got > 0) received_.append(block.data(), got);
    if (got > 0 || (got < 0 && errno == EINTR)) return std::nullopt;
    const int status = reap();
    if (auto outcome = decodeOutcome(received_); outcome && status == 0) return outcome;

    crashed_ = true;
    const std::string how = WIFSIGNALED(status)
                                ? fmt::format("died of signal {} ({})", WTERMSIG(status), strsignal(WTERMSIG(status)))
                                : fmt::format("exited with status {}", WEXITSTATUS(status));
    return Error(ErrorCode::kRankGone, fmt::format("rank {} (process {}) {}", rank_, pid_, how), {rank_});
  }
  [[nodiscard]] bool crashed() const { return crashed_; }

 private:
  /// Never unwinds into the parent's stack, of which it has a copy.
  // NOLINTNEXTLINE(bugprone-exception-escape): terminating is the point; the parent reports the crash.
  [[noreturn]] static void live(pid_t parent, int pipe, const std::function<Outcome()>& work) noexcept {
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    if (getppid() != parent) _exit(1);
    dup2(STDERR_FILENO, STDOUT_FILENO);  // Whatever a fabric's library prints must not land in the report.
    const std::string bytes = encodeOutcome(work());
    for (std::size_t sent = 0; sent < bytes.size();) {
      const ssize_t wrote = write(pipe, bytes.data() + sent, bytes.size() - sent);
      if (wrote < 0 && errno != EINTR) _exit(1);
      sent += std::max<ssize_t>(wrote, 0);
    }
    _exit(0);
  }

  int reap() {
    close(pipe_);
    pipe_ = -1;
    int status = 0;
    while (waitpid(pid_, &status, 0) < 0 && errno == EINTR) {
    }
    return status;
  }

  int rank_;
  pid_t pid_ = -1;
  int pipe_ = -1;
  std::string received_;
  bool crashed_ = false;
};

struct Failure {
  int rank;
  Error error;
  bool crashed;

  /// A rank that fails makes the others see it gone, and those may tell of it sooner than it does.
  [[nodiscard]] int remoteness() const {
    if (crashed) return 0;
    if (error.code() == ErrorCode::kRankGone) return 4;
    if (error.code() == ErrorCode::kLinkDown) return 3;
    return error.reporter() == rank || error.reporter() < 0 ? 1 : 2;
  }
};

/// Waits until pipes are readable or `deadline` passes, and returns their ranks.
std::vector<int> awaitPipes(const std::deque<Child>& children, Clock::time_point deadline) {
  std::vector<pollfd> pipes;
  pipes.reserve(children.size());
  for (const Child& child : children) pipes.push_back({child.pipe(), POLLIN, 0});
  const auto left = std::chrono::ceil<std::chrono::milliseconds>(deadline - Clock::now()).count();
  poll(pipes.data(), pipes.size(), static_cast<int>(std::clamp<std::int64_t>(left, 0, 60'000)));
  std::vector<int> ready;
  for (std::size_t rank = 0; rank < pipes.size(); ++rank) {
    if (pipes[rank].revents != 0) ready.push_back(static_cast<int>(rank));
  }
  return ready;
}

void blameFirstCause(const std::vector<Failure>& failures, LocalResult& result) {
  const Failure& cause = *std::min_element(failures.begin(), failures.end(), [](const Failure& a, const Failure& b) {
    return a.remoteness() < b.remoteness();
  });
  result.outcome = cause.error;
  for (const Failure& failure : failures) {
    if (failure.rank != cause.rank && failure.error.breaksExchange()) result.bystanders.push_back(failure.rank);
  }
  std::sort(result.bystanders.begin(), result.bystanders.end());
}

}  // namespace

LocalResult runLocalRanks(int ranks, double timeoutSeconds, Clock::time_point deadline,
                          const std::function<Report(const Group&)>& body) {
  SharedBoard board(ranks, timeoutSeconds);
  const std::vector<int> cpus = cpusByCore();
  std::signal(SIGCHLD, SIG_DFL);  // If it is ignored, exit statuses are lost.
  std::fflush(nullptr);
  std::deque<Child> children;
  for (int rank = 0; rank < ranks; ++rank) {
    children.emplace_back(rank, [&]() -> Outcome {
      for (int earlier = 0; earlier < rank; ++earlier) close(children[earlier].pipe());
      pinToShare(cpus, rank, ranks);
      try {
        return body(board.groupOf(rank));
      } catch (...) {
        return currentError(rank);
      }
    });
  }

  LocalResult result;
  std::vector<Failure> failures;
  for (int running = ranks; running > 0 && Clock::now() < deadline;) {
    for (const int rank : awaitPipes(children, deadline)) {
      const auto outcome = children[rank].receive();
      if (!outcome) continue;
      --running;
      board.markGone(rank);
      if (const auto* error = std::get_if<Error>(&*outcome)) {
        failures.push_back({rank, *error, children[rank].crashed()});
        deadline = std::min(deadline, Clock::now() + kGrace);
      } else if (rank == 0) {
        result.outcome = outcome;
      }
    }
  }
  for (int rank = 0; rank < ranks; ++rank) {
    if (children[rank].running()) result.unfinished.push_back(rank);
  }
  if (!result.unfinished.empty()) result.outcome.reset();
  if (!failures.empty()) blameFirstCause(failures, result);
  return result;
}

}  // namespace crossdock::tools
