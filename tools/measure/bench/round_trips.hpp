#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "crossdock/exchange.hpp"
#include "measure/bench/bench.hpp"
#include "measure/workload/tokens.hpp"

namespace crossdock::tools {

struct Lap {
  float dispatchMicroseconds = 0;
  float combineMicroseconds = 0;
};

/// Everything that one rank of the benchmark sends and fills, allocated and touched beforehand.
struct BenchData {
  BenchData(const Workload& shape, const Group& group, Device where = Device::cpu());

  Workload workload;
  int rank;
  Device device;  ///< Of the tensors below.
  TokenSource source;
  TokenRows rows;
  std::vector<TokenChoices> batches;  ///< Used in turn, so that the routing changes with every round trip.
  Tensor out;

  /// The bytes of one call's rows, routing and output.
  [[nodiscard]] std::int64_t liveBytes() const;
  /// What a round trip of `batch` must send to other nodes: a row per token and remote node, each way.
  [[nodiscard]] std::int64_t minimumNetworkBytes(std::size_t batch, const Exchange& exchange) const;
  /// Describes the first token of `out` that is not what identity experts make of `batch`.
  [[nodiscard]] std::optional<std::string> findWrongToken(std::size_t batch, const Exchange& exchange) const;
};

/// Runs round trips with identity experts. Every method is collective.
class RoundTrips {
 public:
  RoundTrips(const BenchData& data, Exchange& exchange, CombineInput input);

  /// Times the next `count` batches, lining the ranks up before each.
  [[nodiscard]] std::vector<Lap> time(std::size_t count);
  /// Likewise, but for the exchange's profile, which holds these calls and no others.
  void profile(std::size_t count);
  /// Runs `batch` with no barrier, so that nothing else reaches the network.
  void runBare(std::size_t batch);

  [[nodiscard]] std::size_t lastBatch() const { return lastBatch_; }
  [[nodiscard]] double meanRows() const { return static_cast<double>(totalRows_) / static_cast<double>(trips_); }
  /// The most that dispatch has delivered at once.
  [[nodiscard]] std::int64_t receivedBytes() const { return receivedBytes_; }
  /// The size of the tensor that the experts write, or 0 if combine reads dispatch's output.
  [[nodiscard]] std::int64_t expertBytes() const;
  /// Whether the experts' tensor, if there is one, lies outside the heap.
  [[nodiscard]] bool hasOrdinaryExperts() const { return hasOrdinaryExperts_; }
  /// The size of this copy of the tokens in the shared pool, if it has one.
  [[nodiscard]] std::int64_t sharedInputBytes() const;
  /// The most private memory that the process held at the end of a bare round trip, with its results still alive.
  [[nodiscard]] std::optional<std::int64_t> peakPrivateBytes() const { return peakPrivateBytes_; }

 private:
  struct Calls {
    DispatchOptions dispatch;
    CombineOptions combine;
  };

  Lap timeNext();
  void lineUp();
  /// On a GPU, waits until the stream has finished.
  void drain() const;
  [[nodiscard]] Calls callsFor(std::size_t batch) const;
  [[nodiscard]] Tensor runExperts(const Dispatched& got) const;
  void account(std::size_t batch, const Dispatched& got);

  const BenchData& data_;
  Exchange& exchange_;
  const bool isShared_;  // On a GPU, results lie in the heap either way.
  const bool hasOrdinaryExperts_;
  Tensor x_;
  std::optional<Tensor> expertRows_;
  bool profiling_ = false;
  std::size_t lastBatch_ = 0;
  std::int64_t trips_ = 0;
  std::int64_t totalRows_ = 0;
  std::int64_t receivedBytes_ = 0;
  std::optional<std::int64_t> peakPrivateBytes_;
};

}  // namespace crossdock::tools
