#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "common/ranks/plan.hpp"
#include "common/report.hpp"
#include "crossdock/exchange.hpp"
#include "measure/page/activity.hpp"
#include "measure/workload/devices.hpp"
#include "measure/workload/workload.hpp"

namespace crossdock::tools {

struct BenchFlags {
  JobFlags job{};
  WorkloadFlags workload{};
  Flag combineInput{}, iterations{}, warmup{};
  std::vector<std::string> baselines{};
  bool sweep = false;  ///< Time several sizes unless the tokens are given.
};

/// Where the rows lie that combine reads.
enum class CombineInput : std::uint8_t {
  kResult,    ///< Where dispatch put them by default: on the CPU, in ordinary memory.
  kOrdinary,  ///< In another tensor of ordinary memory.
  kHeap,      ///< In shared memory, as the tokens do too, so that nothing is copied.
};
inline constexpr std::array<std::string_view, 3> kCombineInputNames{"result", "ordinary", "heap"};

struct BenchMethod {
  CombineInput input = CombineInput::kResult;
  std::optional<std::int64_t> iterations{};
  std::optional<std::int64_t> warmup{};
  double seconds = 1;      ///< About how long to measure, unless `iterations` is given.
  bool forReport = false;  ///< Afterwards, also profile some round trips and measure the memory floor.
};

/// The figures for one token count. Times are medians over the iterations of the slowest rank's.
struct Measurement {
  std::int64_t tokens = 0;
  std::int64_t iterations = 0;
  std::int64_t warmup = 0;
  double dispatchMicroseconds = 0;
  double combineMicroseconds = 0;
  double roundTripMicroseconds = 0;

  // Per round trip, summed over the ranks.
  std::int64_t rowBytes = 0;  ///< Delivered by dispatch and read by combine.
  std::int64_t networkBytes = 0;
  std::int64_t minimumNetworkBytes = 0;

  // The most on any rank.
  std::int64_t stagingBytes = 0;
  std::int64_t liveBytes = 0;
  std::optional<std::int64_t> overheadBytes{};  ///< Nothing if the system does not tell.

  int ranks = 0;
  int nodes = 0;
  int threads = 0;
  std::string provider{};
  std::string gpuPath{};
  GpuUse gpus{};
  std::vector<std::int64_t> expertLoads{};  ///< Over all dispatches up to the last that is timed.

  // Only for a report.
  Activity activity{};
  std::optional<double> floorSeconds{};  ///< Nothing on GPUs.
};

/// Collective. Builds an exchange, times it and checks its last result. Throws if that is wrong.
[[nodiscard]] Measurement measure(const Group& group, const JobPlan& plan, const Workload& workload,
                                  const BenchMethod& method, ExchangeOptions options);

[[nodiscard]] std::string toJson(const Workload& workload, const BenchMethod& method, const Measurement& measurement,
                                 const Settings& settings);

[[nodiscard]] ExitCode runBench(const BenchFlags& flags, const Publish& publish);

}  // namespace crossdock::tools
