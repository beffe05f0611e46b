#include "node/handover.hpp"

#include <fmt/core.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <thread>

#include "node/machine.hpp"

namespace crossdock::node {
namespace {

using base::Descriptor;

Descriptor openSocket() {
  return Descriptor::checked(socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC | SOCK_NONBLOCK, 0),
                             "opening a Unix socket");
}

/// Runs bind or connect on the abstract address of `ticket`.
template <typename Operation>
bool atAddress(const Descriptor& socket, const Ticket& ticket, Operation operation) {
  sockaddr_un address{.sun_family = AF_UNIX, .sun_path = {}};
  const std::string name = fmt::format("crossdock-{:016x}", ticket.socketName);
  std::memcpy(address.sun_path + 1, name.data(), name.size());
  const auto length = static_cast<socklen_t>(offsetof(sockaddr_un, sun_path) + 1 + name.size());
  return operation(socket.get(), reinterpret_cast<const sockaddr*>(&address), length) == 0;
}

bool isSameUser(const Descriptor& socket) {
  ucred peer{};
  socklen_t length = sizeof peer;
  return getsockopt(socket.get(), SOL_SOCKET, SO_PEERCRED, &peer, &length) == 0 && peer.uid == geteuid();
}

/// One byte, with room for the belongings beside it.
struct Envelope {
  Envelope() {
    message.msg_iov = &vector;
    message.msg_iovlen = 1;
    message.msg_control = control.data();
    message.msg_controllen = control.size();
  }
  Envelope(const Envelope&) = delete;
  Envelope& operator=(const Envelope&) = delete;

  char byte = 0;
  iovec vector{&byte, 1};
  alignas(cmsghdr) std::array<char, CMSG_SPACE(sizeof(int) * kBelongings)> control{};
  msghdr message{};
};

/// False means "try again": the kernel limits the descriptors that one user has in transit.
bool answer(const Descriptor& socket, const std::array<int, kBelongings>& mine) {
  Envelope envelope;
  cmsghdr* header = CMSG_FIRSTHDR(&envelope.message);
  header->cmsg_level = SOL_SOCKET;
  header->cmsg_type = SCM_RIGHTS;
  header->cmsg_len = CMSG_LEN(sizeof mine);
  std::memcpy(CMSG_DATA(header), mine.data(), sizeof mine);
  return sendmsg(socket.get(), &envelope.message, MSG_NOSIGNAL) >= 0 ||
         (errno != ETOOMANYREFS && errno != EAGAIN && errno != EINTR);
}

/// False means "not yet". A refusal leaves `belongings` empty.
bool collect(const Descriptor& socket, std::optional<Belongings>& belongings) {
  Envelope envelope;
  if (recvmsg(socket.get(), &envelope.message, MSG_CMSG_CLOEXEC) < 0) return errno != EAGAIN && errno != EINTR;
  Belongings received;
  std::size_t count = 0;
  if (cmsghdr* header = CMSG_FIRSTHDR(&envelope.message); header != nullptr && header->cmsg_type == SCM_RIGHTS) {
    std::array<int, kBelongings> numbers{};
    count = std::min(numbers.size(), (header->cmsg_len - CMSG_LEN(0)) / sizeof(int));
    std::memcpy(numbers.data(), CMSG_DATA(header), count * sizeof(int));
    for (std::size_t i = 0; i < count; ++i) received[i] = Descriptor(numbers[i]);
  }
  if ((envelope.message.msg_flags & MSG_CTRUNC) != 0) {
    errno = EMFILE;
    base::throwSystemError("receiving a peer's heap");
  }
  if (count == kBelongings) belongings = std::move(received);
  return true;
}

}  // namespace

Handover::Handover() : ticket_{randomWord(), {randomWord(), randomWord()}}, listener_(openSocket()) {
  if (!atAddress(listener_, ticket_, bind) || listen(listener_.get(), SOMAXCONN) != 0) {
    base::throwSystemError("listening on a Unix socket");
  }
}

void Handover::request(std::span<const Ticket> tickets) {
  for (const Ticket& ticket : tickets) {
    Descriptor socket = openSocket();
    const bool asked = atAddress(socket, ticket, connect) && isSameUser(socket) &&
                       send(socket.get(), ticket.secret.data(), sizeof ticket.secret, MSG_NOSIGNAL) > 0;
    requests_.push_back(asked ? std::move(socket) : Descriptor());
  }
}

// Every true request already waits in the backlog, with its secret, so nothing here blocks on a stranger.
std::vector<Descriptor> Handover::acceptRequests() {
  // Closed on every path, which tells those still in its backlog that no answer will come.
  const Descriptor listener = std::move(listener_);
  std::vector<Descriptor> askers;
  for (int i = 0; i < 2 * SOMAXCONN; ++i) {
    Descriptor socket(accept4(listener.get(), nullptr, nullptr, SOCK_CLOEXEC | SOCK_NONBLOCK));
    if (!socket) {
      if (errno == EAGAIN) break;
      if (errno == EINTR || errno == ECONNABORTED) continue;
      base::throwSystemError("accepting on a Unix socket");
    }
    decltype(Ticket::secret) shown{};
    if (isSameUser(socket) && recv(socket.get(), shown.data(), sizeof shown, 0) == sizeof shown &&
        shown == ticket_.secret) {
      askers.push_back(std::move(socket));
    }
  }
  return askers;
}

std::vector<std::optional<Belongings>> Handover::complete(const std::array<int, kBelongings>& mine,
                                                          base::Clock::time_point deadline) {
  std::vector<Descriptor> askers = acceptRequests();
  std::vector<std::optional<Belongings>> answers(requests_.size());
  while (true) {
    while (!askers.empty() && answer(askers.back(), mine)) askers.pop_back();
    bool waiting = !askers.empty();
    for (std::size_t i = 0; i < requests_.size(); ++i) {
      if (requests_[i] && collect(requests_[i], answers[i])) requests_[i].reset();
      waiting = waiting || requests_[i];
    }
    if (!waiting || base::Clock::now() > deadline) return answers;
    std::this_thread::sleep_for(std::chrono::microseconds(200));
  }
}

}  // namespace crossdock::node
