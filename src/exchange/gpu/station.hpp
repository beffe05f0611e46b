#pragma once

#include <atomic>
#include <memory>
#include <optional>
#include <vector>

#include "gpu/doorbell.hpp"
#include "gpu/keeper.hpp"
#include "net/bulk.hpp"

namespace crossdock::exchange {

using cuda::Global;

/// What a stream rings with: the call's id, and whether this is its first ring and its last.
struct Token {
  static constexpr std::uint32_t kFirst = 1;
  static constexpr std::uint32_t kLast = 2;
  static constexpr int kIdShift = 2;
  static constexpr std::uint32_t kMaxId = UINT32_MAX >> kIdShift;
};

/// What one rank's calls on a GPU work with.
struct Station {
  /// The context is current. `transitKind` is empty if all ranks are in one node.
  Station(const gpu::Gpu& device, std::unique_ptr<gpu::PeerHeaps> mapped, const gpu::MemoryKind& heapKind,
          const std::optional<gpu::MemoryKind>& transitKind, std::size_t heapLimit, std::optional<int> smLimit);

  [[nodiscard]] std::vector<gpu::Heap*> heaps() const;
  /// For the proxy: frees the stream.
  void answer();

  const gpu::Gpu& gpu;
  const std::optional<int> maxSms;
  const std::shared_ptr<gpu::Timeline> timeline = std::make_shared<gpu::Timeline>();
  const std::unique_ptr<gpu::PeerHeaps> peers;
  const std::shared_ptr<gpu::Heap> heap;     ///< What the node maps: outputs, routes, and calls' working memory.
  const std::shared_ptr<gpu::Heap> pinned;   ///< What kernels and the proxy tell each other.
  const std::shared_ptr<gpu::Heap> transit;  ///< Inboxes and outboxes, if there are other nodes.
  gpu::Doorbell doorbell;
  std::optional<gpu::Keeper> keeper;

  std::atomic<bool> midCall{false};  ///< A stream is between a call's first ring and the answer to its last.
  // The proxy's alone.
  std::uint64_t answers = 0;
  /// Leases of calls that went wrong, which a kernel or a NIC may yet touch. They stay until the exchange closes.
  std::vector<std::shared_ptr<gpu::Lease>> abandoned;
};

[[nodiscard]] net::Buffer bufferOf(const gpu::Gpu& gpu, std::shared_ptr<gpu::Allocation> memory);

}  // namespace crossdock::exchange
