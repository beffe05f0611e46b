#include "common/job/rendezvous.hpp"

#include <fmt/core.h>
#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <climits>
#include <mutex>
#include <thread>

#include "common/job/hub.hpp"
#include "crossdock/environment.hpp"
#include "crossdock/placement.hpp"
#include "hooks/system.hpp"

namespace crossdock::tools::job {
namespace {

using hooks::Clock;
using std::chrono::milliseconds;

// The hub reports at a rank's deadline. Only if it stays silent this much longer is rank 0 itself to blame.
constexpr milliseconds kHubGrace{1000};
// How long rank 0 waits for its port, which the job's previous command may just be closing.
constexpr milliseconds kPortPatience{2000};
constexpr milliseconds kFirstPause{5};
constexpr milliseconds kLongestPause{200};

Hello helloOf(const Invitation& invitation) {
  std::array<char, HOST_NAME_MAX + 1> host{};
  gethostname(host.data(), host.size() - 1);
  return {digestOf(invitation.token), digestOf(invitation.jobId),
          invitation.version,         invitation.rank,
          invitation.ranks,           fmt::format("process {} on {}", getpid(), host.data())};
}

/// One rank's end of the star.
class Member {
 public:
  explicit Member(const Invitation& invitation)
      : address_(invitation.address), hello_(helloOf(invitation)), timeoutSeconds_(invitation.timeoutSeconds) {}
  ~Member() {
    connection_.close();
    if (birthplace_.forked()) std::ignore = hub_.release();  // Its thread did not come along.
  }
  Member(const Member&) = delete;
  Member& operator=(const Member&) = delete;

  void join() {
    const Deadline deadline = Clock::now() + hooks::fromSeconds(timeoutSeconds_);
    if (hello_.rank == 0) {
      host(std::min(deadline, Clock::now() + kPortPatience));
    } else {
      visit(deadline);
    }
    gather({}, deadline);
  }

  void allGather(const void* mine, std::size_t bytes, void* all) {
    if (birthplace_.forked()) throw Error(ErrorCode::kInvalidArgument, "a forked child cannot use its parent's group");
    if (const std::size_t most = std::min(kMaxOfferBytes, kMaxResultBytes / hello_.ranks); bytes > most) {
      throw Error(ErrorCode::kInvalidArgument,
                  fmt::format("rank {} offers {} bytes to an all-gather; among {} ranks the limit is {}", hello_.rank,
                              bytes, hello_.ranks, most),
                  {hello_.rank});
    }
    const std::lock_guard lock(mutex_);
    if (failure_) throw Error(*failure_);
    try {
      const std::string result =
          gather({static_cast<const char*>(mine), bytes}, Clock::now() + hooks::fromSeconds(timeoutSeconds_));
      hooks::copyBytes(all, result.data(), result.size());
    } catch (const Error& error) {
      failure_ = error;
      throw;
    }
  }

 private:
  void host(Deadline deadline) {
    Hub::reserveDescriptors(hello_.ranks);
    hooks::Descriptor listener;
    while (!(listener = listenAt(address_))) {
      if (Clock::now() >= deadline) throw portTaken();
      // If a hub has the port, its refusal says whether this is a second rank 0 or a second job.
      knock(deadline);
      std::this_thread::sleep_for(kLongestPause);
    }
    std::array<int, 2> ends{};
    if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0, ends.data()) != 0) {
      hooks::throwSystemError("opening a socket for the rendezvous");
    }
    connection_ = Connection(hooks::Descriptor(ends[0]));
    hub_ = std::make_unique<Hub>(std::move(listener), address_, hello_, hooks::Descriptor(ends[1]));
  }

  void visit(Deadline deadline) {
    for (milliseconds pause = kFirstPause; !knock(deadline); pause = std::min(2 * pause, kLongestPause)) {
      if (Clock::now() + pause >= deadline) {
        std::this_thread::sleep_until(deadline);
        throw Error(ErrorCode::kTimeout,
                    fmt::format("rank {} did not find rank 0 at {} within {} s ({}); check that rank 0 was started and "
                                "can be reached there, or set CROSSDOCK_RENDEZVOUS",
                                hello_.rank, address_.text(), timeoutSeconds_, obstacle_),
                    {0});
      }
      std::this_thread::sleep_for(pause);
    }
  }

  /// One try at being admitted. Throws if another try would be no use.
  bool knock(Deadline deadline) {
    connection_ = Connection(connectTo(address_, deadline, obstacle_));
    if (!connection_.open()) return false;
    std::optional<Frame> frame;
    try {
      frame = receive(kGreeting.size(), deadline);
    } catch (const Error& error) {
      if (error.code() != ErrorCode::kProtocol) throw;
      throw portTaken();
    }
    if (frame) {
      if (frame->kind != FrameKind::kGreeting || frame->body != kGreeting) throw portTaken();
      connection_.send(FrameKind::kHello, encodeHello(hello_));
      frame = receive(kMaxFailureBody, deadline + kHubGrace);
    }
    if (!frame) {
      obstacle_ = connection_.open() ? "the port is open, but silent" : "the connection was closed";
    } else if (frame->kind == FrameKind::kRetry) {
      obstacle_ = "rank 0 is still in the job's previous command";
    } else {
      expect(*frame, FrameKind::kWelcome, 0);
      return true;
    }
    connection_.close();
    return false;
  }

  std::string gather(std::string_view mine, Deadline deadline) {
    const double patience = std::clamp(hooks::toSeconds(deadline - Clock::now()), 0.0, kMaxTimeoutSeconds);
    connection_.send(FrameKind::kOffer, encodeOffer({patience, mine}));
    const std::size_t bytes = mine.size() * hello_.ranks;
    // The hub's clock starts when the offer has arrived. Rank 0 leaves the timing to it, being the same process.
    const auto silence = hooks::fromSeconds(patience) + kHubGrace;
    std::optional<Frame> frame =
        receive(std::max(bytes, kMaxFailureBody), hub_ ? Deadline::max() : Clock::now() + silence, silence);
    if (!frame && connection_.open()) {
      throw Error(ErrorCode::kTimeout,
                  fmt::format("rank 0, which holds the rendezvous at {}, did not answer within {} s; it is frozen or "
                              "cut off",
                              address_.text(), timeoutSeconds_),
                  {0});
    }
    if (!frame) {
      throw Error(
          ErrorCode::kRankGone,
          fmt::format("rank 0, which held the rendezvous at {}, exited; its own output says why", address_.text()),
          {0});
    }
    expect(*frame, FrameKind::kResult, bytes);
    return std::move(frame->body);
  }

  /// Nothing if the connection closes or the deadline passes first. Whenever bytes move, `renewal` is left at least.
  std::optional<Frame> receive(std::size_t maxBody, Deadline deadline, Clock::duration renewal = {}) {
    while (true) {
      if (auto frame = connection_.next(maxBody)) return frame;
      pollfd interest = connection_.interest();
      if (!connection_.open() || !pollUntil({&interest, 1}, deadline)) return std::nullopt;
      connection_.exchangeBytes();
      deadline = std::max(deadline, Clock::now() + renewal);
    }
  }

  void expect(const Frame& frame, FrameKind kind, std::size_t bytes) const {
    if (frame.kind == FrameKind::kFailure) throw decodeFailure(frame.body, hello_.ranks);
    if (frame.kind != kind || frame.body.size() != bytes) {
      throw Error(ErrorCode::kProtocol, fmt::format("the rendezvous at {} answered out of turn", address_.text()), {0});
    }
  }

  [[nodiscard]] Error portTaken() const {
    return {ErrorCode::kSystem, fmt::format("rank {} finds another program using {}; choose a free port in "
                                            "CROSSDOCK_RENDEZVOUS",
                                            hello_.rank, address_.text())};
  }

  const Address address_;
  const Hello hello_;
  const double timeoutSeconds_;
  hooks::Birthplace birthplace_;
  std::mutex mutex_;
  Connection connection_;
  std::unique_ptr<Hub> hub_;  ///< Rank 0 only.
  std::string obstacle_;      ///< Why the last knock failed.
  std::optional<Error> failure_;
};

}  // namespace

Group meet(const Invitation& invitation) {
  if (invitation.rank < 0 || invitation.rank >= invitation.ranks || invitation.ranks > Placement::kMaxRanks) {
    throw Error(ErrorCode::kInvalidArgument, fmt::format("there is no rank {} of {}; a job has at most {} ranks",
                                                         invitation.rank, invitation.ranks, Placement::kMaxRanks));
  }
  if (!(invitation.timeoutSeconds > 0 && invitation.timeoutSeconds <= kMaxTimeoutSeconds)) {
    throw Error(ErrorCode::kInvalidArgument, fmt::format("the timeout is {} s; it must be above 0 and at most {}",
                                                         invitation.timeoutSeconds, kMaxTimeoutSeconds));
  }
  if (invitation.ranks == 1) {
    return {0, 1, [](const void* mine, std::size_t bytes, void* all) { hooks::copyBytes(all, mine, bytes); }};
  }
  const auto member = std::make_shared<Member>(invitation);
  member->join();
  return {invitation.rank, invitation.ranks,
          [member](const void* mine, std::size_t bytes, void* all) { member->allGather(mine, bytes, all); }};
}

}  // namespace crossdock::tools::job
