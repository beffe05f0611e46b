#include "common/job/hub.hpp"

#include <fmt/core.h>
#include <sys/resource.h>
#include <sys/socket.h>

#include <algorithm>
#include <cerrno>

#include "hooks/system.hpp"

namespace crossdock::tools::job {
namespace {

// Connections beyond one per rank. The oldest makes way for the newest, so silent ones cannot lock a rank out.
constexpr std::size_t kSpareConnections = 64;
// How long a failure may take to leave before rank 0 is told regardless.
constexpr std::chrono::milliseconds kFailurePatience{250};

/// Takes the same time wherever the two differ.
bool sameSecret(const Digest& a, const Digest& b) { return ((a[0] ^ b[0]) | (a[1] ^ b[1])) == 0; }

}  // namespace

void Hub::reserveDescriptors(int ranks) {
  constexpr rlim_t kLeastForOtherUses = 64;
  constexpr rlim_t kUsualLimit = 1024;
  const rlim_t sockets = ranks + kSpareConnections;
  rlimit limit{};
  if (getrlimit(RLIMIT_NOFILE, &limit) != 0 || limit.rlim_cur >= sockets + kUsualLimit / 2) return;
  if (limit.rlim_max < sockets + kLeastForOtherUses) {
    throw Error(ErrorCode::kSystem,
                fmt::format("rank 0 holds a socket for each of the {} ranks, but may open only {} files; raise "
                            "`ulimit -Hn` to {} or more",
                            ranks, limit.rlim_max, sockets + kUsualLimit),
                {0});
  }
  limit.rlim_cur = std::min(limit.rlim_max, sockets + kUsualLimit);
  if (setrlimit(RLIMIT_NOFILE, &limit) != 0) hooks::throwSystemError("raising `ulimit -n` for the rendezvous");
}

Hub::Hub(hooks::Descriptor listener, Address address, Hello own, hooks::Descriptor toRankZero)
    : listener_(std::move(listener)), address_(std::move(address)), own_(std::move(own)), seats_(own_.ranks) {
  seats_[0] = {Connection(std::move(toRankZero)), own_.process, std::nullopt};
  thread_ = std::thread([this] { serve(); });
}

void Hub::serve() {
  try {
    while (seats_[0].connection.open()) step();
  } catch (const std::exception& error) {
    fail(Error(ErrorCode::kSystem, fmt::format("the rendezvous on rank 0 failed: {}", error.what()), {0}));
    if (heldForRankZero_) seats_[0].connection.send(heldForRankZero_);
  }
  listener_.reset();
  visitors_.clear();
  seats_.clear();
}

void Hub::step() {
  // Only open connections are listed, since poll() refuses more entries than a process may have descriptors.
  const std::vector<int> present = ranksWhere([](const Seat& seat) { return seat.connection.open(); });
  std::vector<pollfd> watched{{listener_.get(), POLLIN, 0}};
  for (const int rank : present) watched.push_back(seats_[rank].connection.interest());
  for (const Connection& visitor : visitors_) watched.push_back(visitor.interest());
  pollUntil(watched, std::min(deadline_, flushDeadline_));

  const pollfd* event = watched.data() + 1;
  for (const int rank : present) {
    if ((event++)->revents != 0) hearRank(rank);
  }
  for (Connection& visitor : visitors_) {
    if ((event++)->revents != 0) hearVisitor(visitor);
  }
  visitors_.remove_if([](const Connection& visitor) { return !visitor.open(); });
  if (watched[0].revents != 0) acceptVisitors();

  if (!failure_) judgeRound();
  if (!heldForRankZero_) return;
  const auto behind = ranksWhere([](const Seat& seat) { return !seat.connection.flushed(); });
  if (behind.empty() || (failure_ && hooks::Clock::now() >= flushDeadline_)) {
    seats_[0].connection.send(std::exchange(heldForRankZero_, nullptr));
    flushDeadline_ = Deadline::max();
  } else if (hooks::Clock::now() >= flushDeadline_) {
    fail(Error(ErrorCode::kTimeout, fmt::format("{} stopped reading from the rendezvous", hooks::listRanks(behind)),
               behind));
  }
}

void Hub::acceptVisitors() {
  const std::size_t room = ranksWhere([](const Seat& seat) { return !seat.taken(); }).size() + kSpareConnections;
  // A bounded batch, so that each newcomer is heard before a flood can push it out.
  for (std::size_t batch = 0; batch < kSpareConnections / 2; ++batch) {
    hooks::Descriptor socket(accept4(listener_.get(), nullptr, nullptr, SOCK_NONBLOCK | SOCK_CLOEXEC));
    if (!socket) {
      // Other errors concern one connection, or mean that none is waiting.
      if (batch > 0 || (errno != EMFILE && errno != ENFILE && errno != ENOMEM && errno != ENOBUFS)) return;
      if (visitors_.empty()) hooks::throwSystemError("accepting a connection");
      visitors_.pop_front();
      return;
    }
    if (visitors_.size() >= room) visitors_.pop_front();
    visitors_.emplace_back(std::move(socket)).send(FrameKind::kGreeting, kGreeting);
  }
}

void Hub::hearVisitor(Connection& visitor) {
  visitor.exchangeBytes();
  Hello hello;
  try {
    const auto frame = visitor.next(kMaxHelloBody);
    if (!frame) return;
    if (frame->kind != FrameKind::kHello) throw Error(ErrorCode::kProtocol, "a rank must first say who it is");
    hello = decodeHello(frame->body);
  } catch (const Error& error) {
    visitor.send(FrameKind::kFailure, encodeFailure(error));
    visitor.close();
    return;
  }

  if (const auto objection = objectionTo(hello)) {
    lastRefusal_ = objection->what();
    visitor.send(FrameKind::kFailure, encodeFailure(*objection));
  } else if (seats_[hello.rank].gone()) {
    visitor.send(FrameKind::kRetry);  // The job's next command, which will find the next hub.
  } else if (failure_) {
    visitor.send(FrameKind::kFailure, encodeFailure(*failure_));
  } else {
    visitor.send(FrameKind::kWelcome);
    seats_[hello.rank] = {std::exchange(visitor, {}), hello.process.empty() ? "a process" : hello.process, {}};
  }
  visitor.close();
}

std::optional<Error> Hub::objectionTo(const Hello& hello) {
  const auto refusal = [&](ErrorCode code, const std::string& reason) {
    return Error(code,
                 fmt::format("the rendezvous at {} refused rank {} ({}): {}", address_.text(), hello.rank,
                             hello.process, reason),
                 {hello.rank});
  };
  // The token comes first, so that a stranger learns nothing about the job.
  if (!sameSecret(hello.token, own_.token)) {
    return refusal(
        ErrorCode::kInvalidArgument,
        "its token is wrong; unless all nodes share ~/.crossdock/key, give all ranks the same CROSSDOCK_TOKEN, "
        "such as the output of `openssl rand -hex 16`, or, if the port belongs to another job, choose a free one in "
        "CROSSDOCK_RENDEZVOUS");
  }
  if (hello.job != own_.job) {
    return refusal(ErrorCode::kMismatch,
                   "the port belongs to another job; give each job its own port in CROSSDOCK_RENDEZVOUS");
  }
  if (hello.version != own_.version) {
    return refusal(ErrorCode::kMismatch, fmt::format("it runs version {} and rank 0 runs {}; install one version on "
                                                     "all nodes",
                                                     hello.version, own_.version));
  }
  if (hello.ranks != own_.ranks) {
    return refusal(ErrorCode::kMismatch, fmt::format("it counts {} ranks and rank 0 counts {}; give the launcher the "
                                                     "same size on all nodes",
                                                     hello.ranks, own_.ranks));
  }
  // News of the seat's holder leaving may have come since the last poll.
  while (hearRank(hello.rank)) {
  }
  if (const Seat& seat = seats_[hello.rank]; seat.connection.open()) {
    return refusal(ErrorCode::kInvalidArgument,
                   fmt::format("it is a duplicate of {}; give each process its own rank", seat.process));
  }
  return std::nullopt;
}

bool Hub::hearRank(int rank) {
  Seat& seat = seats_[rank];
  const bool heard = seat.connection.exchangeBytes();
  try {
    while (const auto frame = seat.connection.next(kMaxOfferBody)) {
      if (frame->kind != FrameKind::kOffer || seat.offer) throw Error(ErrorCode::kProtocol, "it spoke out of turn");
      const Offer offer = decodeOffer(frame->body);
      seat.offer = offer.bytes;
      const auto patience = hooks::fromSeconds(offer.patienceSeconds);
      if (!failure_ && hooks::Clock::now() + patience < deadline_) {
        deadline_ = hooks::Clock::now() + patience;
        patience_ = patience;
      }
    }
  } catch (const Error& error) {
    seat.connection.close();
    fail(Error(ErrorCode::kProtocol, fmt::format("rank {} broke the rendezvous: {}", rank, error.what()), {rank}));
  }
  return heard;
}

void Hub::judgeRound() {
  const std::size_t offers = ranksWhere([](const Seat& seat) { return seat.offer.has_value(); }).size();
  // Ranks leave at different times after their last round, which is a fault only if another round begins.
  if (offers == 0) return;
  if (const auto gone = ranksWhere([](const Seat& seat) { return seat.gone(); }); !gone.empty()) {
    fail(Error(ErrorCode::kRankGone,
               fmt::format("{} exited during {} (rank {} was {}); its own output says why", hooks::listRanks(gone),
                           stage(), gone[0], seats_[gone[0]].process),
               gone));
  } else if (offers == seats_.size()) {
    finishRound();
  } else if (hooks::Clock::now() >= deadline_) {
    timeOut();
  }
}

void Hub::finishRound() {
  const std::size_t bytes = seats_[0].offer->size();
  if (const auto odd = ranksWhere([&](const Seat& seat) { return seat.offer->size() != bytes; }); !odd.empty()) {
    return fail(Error(ErrorCode::kMismatch,
                      fmt::format("{} and rank 0 disagree about {}: {} bytes against {}; run the same command on all "
                                  "ranks",
                                  hooks::listRanks(odd), stage(), seats_[odd[0]].offer->size(), bytes),
                      odd));
  }
  std::string all;
  all.reserve(bytes * seats_.size());
  for (Seat& seat : seats_) all += *std::exchange(seat.offer, std::nullopt);
  ++round_;
  flushDeadline_ = hooks::Clock::now() + std::max<hooks::Clock::duration>(patience_, kFailurePatience);
  broadcast(encodeFrame(FrameKind::kResult, all));
}

void Hub::timeOut() {
  const auto missing = ranksWhere([](const Seat& seat) { return !seat.offer; });
  std::string message = fmt::format("{} did not reach {} in time", hooks::listRanks(missing), stage());
  if (round_ == 0) {
    message += fmt::format(
        "; check that all {} ranks were started and that the address leads to rank 0 ({}{}), or raise "
        "CROSSDOCK_TIMEOUT",
        own_.ranks, own_.process, address_.isLoopback() ? ", listening on loopback only" : "");
    if (!lastRefusal_.empty()) message += ". Meanwhile " + lastRefusal_;
  } else {
    message += fmt::format(" (rank {} is {}); if it is merely slow, raise CROSSDOCK_TIMEOUT", missing[0],
                           seats_[missing[0]].process);
  }
  fail(Error(ErrorCode::kTimeout, message, missing));
}

void Hub::fail(const Error& error) {
  if (failure_) return;
  failure_ = error;
  flushDeadline_ = hooks::Clock::now() + kFailurePatience;
  broadcast(encodeFrame(FrameKind::kFailure, encodeFailure(error)));
}

void Hub::broadcast(std::string frame) {
  deadline_ = Deadline::max();
  heldForRankZero_ = std::make_shared<const std::string>(std::move(frame));
  for (std::size_t rank = 1; rank < seats_.size(); ++rank) seats_[rank].connection.send(heldForRankZero_);
}

std::string Hub::stage() const {
  return round_ == 0 ? fmt::format("the rendezvous at {}", address_.text()) : fmt::format("all-gather {}", round_);
}

template <typename Predicate>
std::vector<int> Hub::ranksWhere(Predicate predicate) const {
  std::vector<int> ranks;
  for (int rank = 0; rank < own_.ranks; ++rank) {
    if (predicate(seats_[rank])) ranks.push_back(rank);
  }
  return ranks;
}

}  // namespace crossdock::tools::job
