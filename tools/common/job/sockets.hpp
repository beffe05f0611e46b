#pragma once

#include <poll.h>

#include <deque>
#include <memory>
#include <span>
#include <string>
#include <string_view>

#include "common/job/wire.hpp"
#include "hooks/system.hpp"

namespace crossdock::tools::job {

using Deadline = hooks::Clock::time_point;

struct Address {
  std::string host;
  int port = 0;

  /// Takes host:port or [IPv6]:port. Throws kInvalidArgument, blaming `origin`.
  [[nodiscard]] static Address parse(std::string_view text, std::string_view origin);
  [[nodiscard]] std::string text() const;
  /// Whether the host is "localhost" or a loopback literal. A name that merely resolves to loopback here, as Debian
  /// makes a machine's own name do, may well lead to this machine from others.
  [[nodiscard]] bool isLoopback() const;
};

/// Listens there if the host is a numeric address of this machine. A name may mean another address to the other ranks,
/// so then it listens on all. Empty if the port is taken.
[[nodiscard]] hooks::Descriptor listenAt(const Address& address);

/// Tries each of the host's addresses once. If none answers, the result is empty and `obstacle` says why.
[[nodiscard]] hooks::Descriptor connectTo(const Address& address, Deadline deadline, std::string& obstacle);

/// poll() that outlasts signals. Returns false at the deadline.
bool pollUntil(std::span<pollfd> watched, Deadline deadline);

/// Frames over a socket. Nothing here blocks or raises SIGPIPE.
class Connection {
 public:
  Connection() = default;
  explicit Connection(hooks::Descriptor socket);

  /// Sends what the socket takes now, and keeps the rest for exchangeBytes().
  void send(std::shared_ptr<const std::string> frame);
  void send(FrameKind kind, std::string_view body = {});
  /// Reads once and writes what it can. Returns whether any bytes came.
  bool exchangeBytes();
  /// As FrameReader::next. Frames that came before the peer left can still be read.
  [[nodiscard]] std::optional<Frame> next(std::size_t maxBody) { return reader_.next(maxBody); }

  [[nodiscard]] bool open() const { return static_cast<bool>(socket_); }
  [[nodiscard]] bool flushed() const { return unsent_.empty(); }
  /// What to poll for. poll() skips a closed connection.
  [[nodiscard]] pollfd interest() const;
  void close();

 private:
  void flush();

  hooks::Descriptor socket_;
  FrameReader reader_;
  std::deque<std::shared_ptr<const std::string>> unsent_;
  std::size_t sentOfFirst_ = 0;
};

}  // namespace crossdock::tools::job
