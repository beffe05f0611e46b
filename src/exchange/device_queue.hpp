#pragma once

// What the rest of the library knows of an exchange on a GPU. Nothing here needs CUDA to compile.

#include <memory>
#include <string>
#include <vector>

#include "exchange/operation.hpp"
#include "exchange/settings.hpp"
#include "exchange/watch.hpp"
#include "net/link.hpp"

namespace crossdock::exchange {

class Engine;

/// A call that has been put on a stream.
class StreamCall {
 public:
  StreamCall() = default;
  StreamCall(const StreamCall&) = delete;
  StreamCall& operator=(const StreamCall&) = delete;
  virtual ~StreamCall() = default;

  /// Whether the GPU has finished it.
  [[nodiscard]] virtual bool ready() = 0;
  /// Orders the current stream after it, and returns its result. The host waits only for what it must know.
  virtual Outcome wait() = 0;
};

/// Takes an exchange's calls in place of the Engine's queue, and feeds them to it as their streams reach them.
/// Thread-safe. Methods are those of Exchange.
class DeviceQueue : public Bulletins {
 public:
  using Submitted = std::unique_ptr<StreamCall>;

  /// `options.placement` is set.
  [[nodiscard]] virtual Submitted dispatch(const Tensor& x, const Tensor& expertIds, const DispatchOptions& options,
                                           bool async) = 0;
  [[nodiscard]] virtual Submitted dispatch(const Tensor& x, const Route& route, const Cargo& cargo, bool async) = 0;
  [[nodiscard]] virtual Submitted combine(const Tensor& rows, const Route& route, const CombineOptions& options,
                                          bool async) = 0;
  [[nodiscard]] virtual Submitted barrier() = 0;
  [[nodiscard]] virtual Submitted refuse(const std::string& reason) = 0;

  [[nodiscard]] virtual Tensor empty(DType dtype, std::int64_t rows, std::int64_t cols) = 0;
  virtual std::size_t trim() = 0;
  virtual void synchronize() = 0;
  [[nodiscard]] virtual cuda::Stream commStream() const = 0;
  [[nodiscard]] virtual HeapUsage usage() const = 0;

  /// Waits until the engine has run every call that the host has made, or only those whose results it has taken and
  /// the replays of graphs.
  virtual void awaitCalls() = 0;
  virtual void awaitClaimedCalls() noexcept = 0;
  /// Once the engine fails every call: lets the rest pass through their streams, and frees all but the leases.
  virtual void close() noexcept = 0;
};

/// One rank's GPU during set-up.
class DeviceSite {
 public:
  DeviceSite() = default;
  DeviceSite(const DeviceSite&) = delete;
  DeviceSite& operator=(const DeviceSite&) = delete;
  virtual ~DeviceSite() = default;

  /// Which ranks can map each other's GPU memory. They need not share a machine.
  [[nodiscard]] virtual const plan::Topology& topology() const = 0;
  virtual void describeTo(net::LinkRequest& request) const = 0;
  /// Makes the GPU's context current on this thread until the result is dropped. Libfabric calls CUDA as it starts,
  /// which would otherwise give every rank a context on the first GPU.
  [[nodiscard]] virtual std::shared_ptr<void> enter() const = 0;
  /// Makes the heaps, and returns Transport::gpuPath. `network` may be null. Not collective.
  virtual std::string furnish(net::Network* network) = 0;
  [[nodiscard]] virtual std::unique_ptr<DeviceQueue> open(Engine& engine) = 0;
};

/// The ranks that were given the same node as this one, and so may share its memory if they can.
struct Candidates {
  std::vector<int> all;
  std::vector<std::string> machineOfRank;
};

/// Collective, like setUp().
[[nodiscard]] std::unique_ptr<DeviceSite> surveyGpus(const Group& group, const Settings& settings,
                                                     const Candidates& candidates);

}  // namespace crossdock::exchange
