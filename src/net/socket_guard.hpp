#pragma once

#include <cstdint>
#include <string_view>

namespace crossdock::net {

/// Keeps a TCP provider's sockets out of child processes, where they would make a dead rank look merely silent.
/// Libfabric does not tell which they are, so they are known by the listening address at either end.
/// A forked child finds them closed.
class SocketGuard {
 public:
  enum class End : std::uint8_t { kOwn, kPeer };

  SocketGuard() = default;
  SocketGuard(const SocketGuard&) = delete;
  SocketGuard& operator=(const SocketGuard&) = delete;
  ~SocketGuard();

  /// `address` holds a sockaddr.
  void add(End end, std::string_view address);
  /// Marks the sockets that are open now, for children that are spawned without fork's handlers.
  static void closeOnExec();
};

}  // namespace crossdock::net
