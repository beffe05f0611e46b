#include "common/job/sockets.hpp"

#include <fmt/core.h>
#include <netdb.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/socket.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <climits>
#include <cstring>
#include <future>
#include <system_error>
#include <thread>

#include "common/text.hpp"

namespace crossdock::tools::job {
namespace {

// An address that swallows packets must not keep a host's other addresses from being tried.
constexpr std::chrono::seconds kConnectPatience{3};

struct Resolution {
  std::shared_ptr<addrinfo> addresses;
  int status = 0;
};

Resolution lookUp(const Address& address, int flags) {
  addrinfo hints{};
  hints.ai_flags = flags | AI_NUMERICSERV;
  hints.ai_socktype = SOCK_STREAM;
  addrinfo* found = nullptr;
  const char* host = address.host == "localhost" ? "127.0.0.1" : address.host.c_str();
  const int status = getaddrinfo(host, std::to_string(address.port).c_str(), &hints, &found);
  if (status != 0) return {nullptr, status};
  return {{found, freeaddrinfo}};
}

Resolution resolve(const Address& address, Deadline deadline) {
  if (Resolution literal = lookUp(address, AI_NUMERICHOST); literal.addresses) return literal;
  // getaddrinfo has no deadline, so it runs on a thread that can be left behind.
  std::packaged_task<Resolution()> task([address] { return lookUp(address, 0); });
  std::future<Resolution> result = task.get_future();
  std::thread(std::move(task)).detach();
  return result.wait_until(deadline) == std::future_status::ready ? result.get() : Resolution{nullptr, EAI_AGAIN};
}

hooks::Descriptor openSocket(int family) {
  hooks::Descriptor opened(socket(family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0));
  if (!opened && errno != EAFNOSUPPORT) hooks::throwSystemError("opening a socket for the rendezvous");
  return opened;
}

void setOption(const hooks::Descriptor& socket, int level, int option, int value) {
  setsockopt(socket.get(), level, option, &value, sizeof value);
}

/// TCP joins a socket to itself if the kernel happens to give it the idle local port that it is dialling.
bool talksToItself(const hooks::Descriptor& socket, const addrinfo& peer) {
  sockaddr_storage own{};
  socklen_t size = sizeof own;
  getsockname(socket.get(), reinterpret_cast<sockaddr*>(&own), &size);
  return size == peer.ai_addrlen && std::memcmp(&own, peer.ai_addr, size) == 0;
}

/// Returns an errno value, or 0.
int dial(const hooks::Descriptor& socket, const addrinfo& peer, Deadline deadline) {
  if (!socket) return EAFNOSUPPORT;
  setOption(socket, SOL_SOCKET, SO_REUSEADDR, 1);  // Never keep rank 0 from listening on this socket's port.
  if (connect(socket.get(), peer.ai_addr, peer.ai_addrlen) != 0 && errno != EINPROGRESS) return errno;
  pollfd writable{socket.get(), POLLOUT, 0};
  if (!pollUntil({&writable, 1}, std::min(deadline, hooks::Clock::now() + kConnectPatience))) return ETIMEDOUT;
  int failure = 0;
  socklen_t size = sizeof failure;
  getsockopt(socket.get(), SOL_SOCKET, SO_ERROR, &failure, &size);
  return failure == 0 && talksToItself(socket, peer) ? ECONNREFUSED : failure;
}

}  // namespace

Address Address::parse(std::string_view text, std::string_view origin) {
  const std::size_t colon = text.rfind(':');
  std::string_view host = text.substr(0, colon);
  const auto port = colon == std::string_view::npos ? 0 : parseInteger(text.substr(colon + 1)).value_or(0);
  const bool bracketed = host.starts_with('[') && host.ends_with(']');
  if (bracketed) host = host.substr(1, host.size() - 2);
  if (host.empty() || host.find_first_of(bracketed ? "[]/ " : "[]/ :") != std::string_view::npos || port < 1 ||
      port > UINT16_MAX) {
    rejectInput(
        fmt::format("{} is \"{}\"; set CROSSDOCK_RENDEZVOUS to rank 0's host and a free port from 1 to 65535, "
                    "such as gpu-01:22500 or [fd00::1]:22500",
                    origin, text));
  }
  return {std::string(host), static_cast<int>(port)};
}

std::string Address::text() const {
  return fmt::format("{}:{}", host.find(':') == std::string::npos ? host : '[' + host + ']', port);
}

bool Address::isLoopback() const {
  const auto literal = lookUp(*this, AI_NUMERICHOST).addresses;
  if (!literal) return false;
  if (literal->ai_family == AF_INET) {
    return ntohl(reinterpret_cast<const sockaddr_in*>(literal->ai_addr)->sin_addr.s_addr) >> 24 == IN_LOOPBACKNET;
  }
  const in6_addr& address = reinterpret_cast<const sockaddr_in6*>(literal->ai_addr)->sin6_addr;
  return IN6_IS_ADDR_LOOPBACK(&address) || (IN6_IS_ADDR_V4MAPPED(&address) && address.s6_addr[12] == IN_LOOPBACKNET);
}

hooks::Descriptor listenAt(const Address& address) {
  // One IPv6 socket serves both families; a machine without IPv6 gets the last.
  std::vector<std::string> hosts{address.host};
  if (!address.isLoopback()) hosts.insert(hosts.end(), {"::", "0.0.0.0"});
  for (const std::string& host : hosts) {
    const auto own = lookUp({host, address.port}, AI_NUMERICHOST).addresses;
    if (!own) continue;
    hooks::Descriptor listener = openSocket(own->ai_family);
    if (!listener) continue;
    setOption(listener, SOL_SOCKET, SO_REUSEADDR, 1);
    if (own->ai_family == AF_INET6) setOption(listener, IPPROTO_IPV6, IPV6_V6ONLY, 0);
    if (bind(listener.get(), own->ai_addr, own->ai_addrlen) == 0 && listen(listener.get(), INT_MAX) == 0) {
      return listener;
    }
    if (errno == EADDRINUSE) return {};
  }
  hooks::throwSystemError(fmt::format("rank 0's listening at {} (CROSSDOCK_RENDEZVOUS sets this)", address.text()));
}

hooks::Descriptor connectTo(const Address& address, Deadline deadline, std::string& obstacle) {
  const Resolution resolution = resolve(address, deadline);
  if (!resolution.addresses) obstacle = fmt::format("the name does not resolve: {}", gai_strerror(resolution.status));
  for (const addrinfo* peer = resolution.addresses.get(); peer != nullptr; peer = peer->ai_next) {
    hooks::Descriptor socket = openSocket(peer->ai_family);
    const int failure = dial(socket, *peer, deadline);
    if (failure == 0) return socket;
    obstacle = std::generic_category().message(failure);
  }
  return {};
}

bool pollUntil(std::span<pollfd> watched, Deadline deadline) {
  while (true) {
    const auto left = std::chrono::ceil<std::chrono::milliseconds>(deadline - hooks::Clock::now()).count();
    const int ready = poll(watched.data(), watched.size(), static_cast<int>(std::clamp<long long>(left, 0, INT_MAX)));
    if (ready > 0) return true;
    if (ready < 0 && errno != EINTR) hooks::throwSystemError("waiting at the rendezvous");
    if (left <= 0) return false;
  }
}

Connection::Connection(hooks::Descriptor socket) : socket_(std::move(socket)) {
  if (socket_) setOption(socket_, IPPROTO_TCP, TCP_NODELAY, 1);
}

void Connection::send(std::shared_ptr<const std::string> frame) {
  if (!open()) return;
  unsent_.push_back(std::move(frame));
  flush();
}

void Connection::send(FrameKind kind, std::string_view body) {
  send(std::make_shared<const std::string>(encodeFrame(kind, body)));
}

void Connection::flush() {
  while (!unsent_.empty()) {
    const std::string_view rest = std::string_view(*unsent_.front()).substr(sentOfFirst_);
    const ssize_t sent = ::send(socket_.get(), rest.data(), rest.size(), MSG_NOSIGNAL);
    if (sent < 0 && (errno == EAGAIN || errno == EINTR)) return;
    if (sent >= 0 && static_cast<std::size_t>(sent) < rest.size()) {
      sentOfFirst_ += sent;
      continue;
    }
    // After an error the socket stays open, since the peer's last words may be waiting in it.
    unsent_.pop_front();
    sentOfFirst_ = 0;
  }
}

bool Connection::exchangeBytes() {
  if (!open()) return false;
  flush();
  std::array<char, 64 << 10> chunk;
  const ssize_t received = recv(socket_.get(), chunk.data(), chunk.size(), 0);
  if (received > 0) {
    reader_.append({chunk.data(), static_cast<std::size_t>(received)});
  } else if (received == 0 || (errno != EAGAIN && errno != EINTR)) {
    close();
  }
  return received > 0;
}

pollfd Connection::interest() const {
  return {socket_.get(), static_cast<short>(flushed() ? POLLIN : POLLIN | POLLOUT), 0};
}

void Connection::close() {
  socket_.reset();
  unsent_.clear();
  sentOfFirst_ = 0;
}

}  // namespace crossdock::tools::job
