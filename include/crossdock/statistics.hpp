#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <vector>

namespace crossdock {

/// How this rank reaches other nodes. Empty on a single node.
struct Transport {
  std::string provider{};              ///< The libfabric provider, such as "efa", "efa-direct" or "tcp;ofi_rxm".
  std::string library{};               ///< Its library and version, such as "libfabric 1.17".
  std::vector<std::string> devices{};  ///< This rank's NICs, named as in /sys/class/infiniband or /sys/class/net.
  bool emulatedWrites = false;         ///< EFA only: the provider emulates RDMA writes in software.
  std::size_t stagingBytes = 0;        ///< All of this rank's rings. It does not depend on the batch.
  /// GPUs only: how rows reach the NIC. "dmabuf", "peer memory" or "pinned host memory".
  std::string gpuPath{};
};

struct HeapUsage {
  std::size_t limit = 0;
  std::size_t committed = 0;  ///< Backed by memory, whether leased or kept warm.
  std::size_t peakCommitted = 0;
  std::size_t leased = 0;       ///< The addresses that live tensors span, sparse tails included.
  std::size_t quarantined = 0;  ///< Of those, the ones that a late rank may still write.
};

/// One rank's totals since its exchange was built or shrunk.
struct Statistics {
  std::uint64_t calls = 0;
  std::uint64_t liveRoutes = 0;
  /// Dispatches that took an extra round between nodes, because not every output was proven to fit.
  std::uint64_t extraRounds = 0;
  std::uint64_t networkBytesSent = 0;     ///< Everything handed to the fabric: rows, headers and credits.
  std::uint64_t networkRowBytesSent = 0;  ///< Of those, rows and scales.
  /// Per *global* expert: the selections that this rank received in dispatches that planned a route.
  std::vector<std::int64_t> expertLoads{};
  /// Per rank: how long this rank waited for it to enter calls.
  std::vector<double> waitSeconds{};
  HeapUsage heap{};
};

}  // namespace crossdock
