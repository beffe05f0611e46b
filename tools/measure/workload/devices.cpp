#include "measure/workload/devices.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <chrono>
#include <set>

#include "common/ranks/gather.hpp"
#include "common/text.hpp"
#include "hooks/system.hpp"
#include "measure/launch/local_ranks.hpp"

namespace crossdock::tools {

std::optional<std::string> whyNoGpu() {
  // A driver without persistence mode takes seconds for each GPU.
  constexpr int kPatienceSeconds = 120;
  const auto deadline = std::chrono::steady_clock::now() + std::chrono::seconds(kPatienceSeconds);
  // The only other thread is the time limit's, which sleeps.
  const LocalResult asked = runLocalRanks(1, kPatienceSeconds, deadline, [](const Group&) {
    return Report{ExitCode::kPass, cuda::unavailableReason().value_or("")};
  });
  // A driver that hangs or crashes is no sign of a machine that was meant to run on its CPUs.
  const Report* report = asked.outcome ? std::get_if<Report>(&*asked.outcome) : nullptr;
  if (report != nullptr) return report->text.empty() ? std::nullopt : std::optional(report->text);
  const std::string fate = asked.outcome ? fmt::format("failed: {}", std::get<Error>(*asked.outcome).what())
                                         : fmt::format("took more than {} s", kPatienceSeconds);
  throw Error(ErrorCode::kUnavailable,
              fmt::format("starting the CUDA driver {}; check `nvidia-smi`, or give --device cpu", fate));
}

std::string GpuUse::describe() const {
  if (busIds.empty()) return "cpu";
  if (sharingRanks.empty()) return "cuda, a GPU for each rank";
  return fmt::format("cuda; {} share GPUs and take turns on them, so times mean little", formatRanks(sharingRanks));
}

GpuUse takeDevice(const Group& group, const Workload& workload, ExchangeOptions& options) {
  if (!workload.onGpus) return {};
  // Not LOCAL_RANK, which is 0 on every rank where a launcher shows each one GPU.
  const std::vector<std::string> machines = allGatherStrings(group, hooks::machineId());
  const auto index = std::count(machines.begin(), machines.begin() + group.rank, machines[group.rank]);
  options.device = Device::cuda(static_cast<int>(index % std::max(cuda::deviceCount(), 1)));
  options.maxSms = workload.maxSms;

  GpuUse use{allGatherStrings(group, cuda::busId(options.device))};
  std::multiset<std::string> taken;
  for (int rank = 0; rank < group.size; ++rank) taken.insert(machines[rank] + use.busIds[rank]);
  for (int rank = 0; rank < group.size; ++rank) {
    if (taken.count(machines[rank] + use.busIds[rank]) > 1) use.sharingRanks.push_back(rank);
  }
  return use;
}

std::string gpuPathsOf(const Group& group, const Exchange& exchange) {
  const std::vector<std::string> all = gatherMessages(group, exchange.transport().gpuPath);
  const std::set different(all.begin(), all.end());
  return joined(std::vector(different.begin(), different.end()), " and ");
}

Tensor placedOn(Device device, const Tensor& tensor) {
  return tensor.device == device ? tensor : cuda::copyTo(device, tensor);
}

std::optional<Tensor> placedOn(Device device, const std::optional<Tensor>& tensor) {
  return tensor ? std::optional(placedOn(device, *tensor)) : std::nullopt;
}

}  // namespace crossdock::tools
