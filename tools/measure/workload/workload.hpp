#pragma once

#include <cstdint>
#include <optional>

#include "common/input/settings.hpp"
#include "crossdock/placement.hpp"
#include "crossdock/reduction.hpp"
#include "crossdock/tensor.hpp"
#include "measure/workload/router.hpp"

namespace crossdock::tools {

struct WorkloadFlags {
  Flag model{}, hidden{}, experts{}, topk{}, tokens{}, routing{};
  Flag dtype{}, layout{}, reduction{}, device{}, seed{};
  Flag placement{};
  RowChoice rows{};
};

/// What the probe and the benchmark send.
struct Workload {
  static constexpr int kScaleBlock = 128;  ///< FP8 rows have an FP32 scale for each block of this many values.

  int hidden = 0;
  int experts = 0;
  int topk = 0;
  std::int64_t tokens = 0;  ///< Per rank.
  bool tokensGiven = false;
  DType dtype = DType::kBF16;  ///< Of dispatch.
  Layout layout = Layout::kExpert;
  Reduction reduction{};
  std::uint64_t seed = 0;
  Routing routing{};
  bool onGpus = false;
  std::optional<int> maxSms{};
  std::optional<Placement> placement{};  ///< From --placement.

  [[nodiscard]] Placement placementOn(int ranks) const {
    return placement ? *placement : Placement::blocks(experts, ranks);
  }
  [[nodiscard]] bool isScaled() const { return dtype == DType::kFP8E4M3; }
  [[nodiscard]] int scalesPerRow() const { return isScaled() ? (hidden + kScaleBlock - 1) / kScaleBlock : 0; }
  [[nodiscard]] DType combineType() const { return isScaled() ? DType::kBF16 : dtype; }
  [[nodiscard]] const char* deviceName() const { return onGpus ? "cuda" : "cpu"; }
  [[nodiscard]] const char* layoutName() const { return layout == Layout::kExpert ? "expert" : "rank"; }
  [[nodiscard]] const char* reductionName() const { return reduction.perRank ? "nested" : "exact"; }

  /// Roughly what each of `ranks` ranks needs when the load is even.
  [[nodiscard]] double bytesPerRank(int ranks) const;
  /// Everything but the tokens, in one line.
  [[nodiscard]] std::string describeRows() const;
};

/// Takes each value from the first of: its flag, --model, its EP_ variable, a file and its default.
/// Throws kInvalidArgument, or kUnavailable for a device that is missing.
[[nodiscard]] Workload resolveWorkload(const WorkloadFlags& flags, int ranks, Settings& settings);

/// Throws kInvalidArgument if `localRanks` of `ranks` would clearly not fit in this machine's memory.
void requireMemoryFor(const Workload& workload, int ranks, int localRanks);

}  // namespace crossdock::tools
