#pragma once

// Which device each rank of the probe and the benchmark uses, and how their tensors get there.

#include <optional>
#include <string>
#include <vector>

#include "crossdock/exchange.hpp"
#include "measure/workload/workload.hpp"

namespace crossdock::tools {

/// Why this process could not use a GPU, or nothing if it could. A child finds out, because a process that has started
/// the driver cannot fork ranks that use it.
[[nodiscard]] std::optional<std::string> whyNoGpu();

/// The ranks' GPUs. Empty on the CPU.
struct GpuUse {
  std::vector<std::string> busIds{};  ///< Per rank.
  std::vector<int> sharingRanks{};    ///< Those whose GPU another rank has too.

  /// One line for a report.
  [[nodiscard]] std::string describe() const;
};

/// Collective. On GPUs, sets the device of `options`: the ranks of a machine take those that they see in turn.
GpuUse takeDevice(const Group& group, const Workload& workload, ExchangeOptions& options);

/// Collective. Each different Transport::gpuPath of the ranks, joined by "and".
[[nodiscard]] std::string gpuPathsOf(const Group& group, const Exchange& exchange);

/// `tensor` itself if it is there already, and otherwise a copy.
[[nodiscard]] Tensor placedOn(Device device, const Tensor& tensor);
[[nodiscard]] std::optional<Tensor> placedOn(Device device, const std::optional<Tensor>& tensor);

}  // namespace crossdock::tools
