#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "crossdock/statistics.hpp"

namespace crossdock::net {

/// A one-sided write from this rank's region into a peer's.
struct Write {
  int peer;
  std::size_t localOffset;
  std::size_t remoteOffset;
  std::size_t bytes;        ///< Positive.
  std::uint32_t immediate;  ///< Shown to the peer once these bytes are in its memory.
  std::uint32_t tag;        ///< Shown to this rank once the source bytes may be reused.
};

/// What a poll found. The caller clears it.
struct LinkEvents {
  struct Failure {
    int peer;  ///< -1 if the link as a whole failed.
    std::string cause;
  };
  std::vector<std::uint32_t> arrived;  ///< Immediates.
  std::vector<std::uint32_t> sent;     ///< Tags. A write that fails is reported below instead.
  std::vector<Failure> failures;
};

/// Reliable one-sided writes with no ordering of any kind: an immediate vouches for its own write alone, and may
/// arrive before or after the writer's tag. One thread at a time uses a link. No method blocks.
class Link {
 public:
  Link() = default;
  Link(const Link&) = delete;
  Link& operator=(const Link&) = delete;
  /// Once this returns, nothing touches the region.
  virtual ~Link() = default;

  /// Opaque bytes with which peers reach this rank's region.
  [[nodiscard]] virtual std::string address() const = 0;
  /// Takes every rank's address, empty for ranks that this one never writes to. All ranks connect before any writes.
  virtual void connect(std::span<const std::string> addresses) = 0;

  /// False means "not now": poll, then try again. One peer's back-pressure does not hold up another's writes.
  [[nodiscard]] virtual bool post(const Write& write) = 0;
  /// Makes progress, which nothing else does, and appends to `events`.
  virtual void poll(LinkEvents& events) = 0;
  /// Descriptors that turn readable when poll has work. Empty if the caller must not rely on being woken: it then
  /// naps briefly and polls again. Ask anew before each sleep.
  [[nodiscard]] virtual std::span<const int> prepareToSleep() = 0;
  /// A tag frees a source and proves nothing more: closing a TCP link can still destroy what it wrote. Before an
  /// orderly close, alternate this with poll until it is true, which takes polls from every peer that is not dead.
  [[nodiscard]] virtual bool delivered() = 0;

  /// Everything but `stagingBytes`.
  [[nodiscard]] virtual Transport describe() const = 0;
};

struct LinkRequest {
  int rank = 0;
  int ranks = 1;
  int hostIndex = 0;  ///< This rank's place among the ranks of its machine, which share its NICs.
  int hostRanks = 1;
  std::optional<std::string> provider{};  ///< What the user asked for; "tcp" stands for any TCP provider.
  std::optional<std::string> iface{};
};

/// A source of links.
class Fabric {
 public:
  Fabric() = default;
  Fabric(const Fabric&) = delete;
  Fabric& operator=(const Fabric&) = delete;
  virtual ~Fabric() = default;

  /// The providers that satisfy `request` here, best first. Never empty: throws kUnavailable with the reason.
  [[nodiscard]] virtual std::vector<std::string> providers(const LinkRequest& request) = 0;
  /// Opens one of those over `region`, which is page-aligned and outlives the link. At most `maxWrites` writes are
  /// ever in flight from this rank, and as many toward it.
  [[nodiscard]] virtual std::unique_ptr<Link> open(const LinkRequest& request, const std::string& provider,
                                                   std::span<std::byte> region, std::size_t maxWrites) = 0;
};

/// Libfabric, loaded on first use.
[[nodiscard]] std::shared_ptr<Fabric> systemFabric();

}  // namespace crossdock::net
