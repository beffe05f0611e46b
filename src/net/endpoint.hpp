#pragma once

#include <rdma/fi_domain.h>
#include <rdma/fi_endpoint.h>

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "net/libfabric.hpp"
#include "net/link.hpp"
#include "net/provider.hpp"
#include "net/socket_guard.hpp"

namespace crossdock::net {

/// Larger registrations have failed on real NICs, so a region is registered in pieces.
inline constexpr std::size_t kPieceBytes = std::size_t{1} << 30;
/// Pieces overlap by this much, so no write straddles two: it has one immediate, and so cannot be split.
inline constexpr std::size_t kMaxWriteBytes = std::size_t{64} << 20;

/// Where a piece of a peer's region is, to its NIC.
struct RemotePiece {
  std::uint64_t address;
  std::uint64_t key;
};

/// What a peer must know to write through one endpoint.
struct EndpointAddress {
  std::string name;
  std::string subnet;
  std::vector<RemotePiece> pieces;
};

[[nodiscard]] std::size_t countPieces(std::size_t regionBytes);

enum class Rest : std::uint8_t {
  kSleep,  ///< The endpoint's descriptor will announce work.
  kNap,    ///< Nothing will.
  kNone,   ///< There is work already.
};

/// One domain, queue and endpoint on one NIC, with the region registered on it.
class Endpoint {
 public:
  Endpoint(const Libfabric& library, const Port& port, Family family, const LinkRequest& request,
           std::span<std::byte> region, std::size_t maxWrites);

  [[nodiscard]] EndpointAddress address() const;
  /// Adds a peer's endpoint, which is then called by the number returned.
  [[nodiscard]] std::size_t addTarget(int peer, const EndpointAddress& address);

  /// Takes the write, unless there is no room for it now. If it fails at once, the next poll says so.
  [[nodiscard]] bool post(std::size_t target, const Write& write);
  void poll(LinkEvents& events);
  [[nodiscard]] bool delivered();
  [[nodiscard]] Rest prepareToSleep();
  [[nodiscard]] int waitDescriptor() const { return waitFd_; }

  [[nodiscard]] const std::string& device() const { return port_.nic.name; }
  [[nodiscard]] bool emulatesWrites() const { return emulatesWrites_; }
  [[nodiscard]] std::size_t maxWriteBytes() const;
  /// Leaks the provider's objects, which belong to the parent of a forked process.
  void abandon();

 private:
  struct Target {
    int peer;
    fi_addr_t address;
    std::vector<RemotePiece> pieces;
    std::size_t inFlight = 0;
    bool reached = false;      ///< A write was accepted, so a connection existed.
    bool unconfirmed = false;  ///< Writes may lie in a socket.
    std::string failure{};
  };
  /// The provider owns `context`, which must come first, from posting until completion.
  struct Operation {
    fi_context2 context;
    std::size_t target;
    std::optional<std::uint32_t> tag;  ///< None for a write of our own.
  };

  void openQueue(std::size_t entries);
  void registerRegion();
  void configureEfa();
  [[nodiscard]] bool submit(std::size_t target, const Write& write, std::uint64_t flags);
  [[nodiscard]] bool hasRoom(const Target& target) const;
  [[nodiscard]] bool refuse(Target& target);
  void fail(Target& target, std::string_view cause);
  void postReceives();
  void reclaimReceive(void* context);
  /// Ends the write that `context` stands for. Null if it is no write of ours.
  const Operation* finish(void* context);
  /// Whether there was one.
  bool readError();
  void check(long result, std::string_view what) const { library_->check(result, what, device()); }

  const Libfabric* library_;
  Port port_;
  Family family_;
  std::span<std::byte> region_;
  bool emulatesWrites_ = false;
  int waitFd_ = -1;
  bool refused_ = false;  ///< A write, since the last rest. No descriptor announces the end of that.

  std::vector<Target> targets_;
  std::size_t unreached_ = 0;
  std::vector<Operation> operations_;
  std::vector<Operation*> idle_;
  /// Only under FI_RX_CQ_DATA, where each arrival uses up a receive.
  std::vector<fi_context2> receives_;
  std::vector<fi_context2*> unposted_;
  std::size_t oldestReceive_ = 0;
  std::vector<LinkEvents::Failure> failures_;
  SocketGuard sockets_;

  // Closed from the bottom up, and before the contexts above go.
  Handle<fid_fabric> fabric_;
  Handle<fid_domain> domain_;
  Handle<fid_av> addresses_;
  Handle<fid_wait> waitSet_;
  Handle<fid_cq> queue_;
  std::vector<Handle<fid_mr>> pieces_;
  Handle<fid_ep> endpoint_;
};

}  // namespace crossdock::net
