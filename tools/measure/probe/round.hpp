#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <vector>

#include "common/machine/counters.hpp"
#include "common/progress.hpp"
#include "crossdock/exchange.hpp"
#include "measure/workload/workload.hpp"

namespace crossdock::tools {

/// Where tests plant the faults that the probe must find.
struct ProbeSeams {
  std::function<void(const Group&, int round, Dispatched&)> afterDispatch{};
  std::function<void(const Group&, int round, const Tensor& rows)> afterCombine{};
  std::function<std::vector<CounterReading>(const std::vector<std::string>& devices)> readCounters{};
};

/// A token's largest error may be this share of its largest value.
inline constexpr double kTolerance = 0.05;

/// What checks found. Tallies of different ranks and rounds add up.
struct Tally {
  std::int64_t rowsReceived = 0;
  std::int64_t wrongArrivals = 0;
  std::int64_t tokens = 0;
  std::int64_t dropped = 0;  ///< Came back as zeros.
  std::int64_t beyondTolerance = 0;
  std::int64_t wrongBits = 0;
  double worstError = 0;     ///< Infinite if any value was NaN.
  std::uint64_t digest = 0;  ///< The sum of each token's hash, which no order or split of the tokens changes.

  Tally& operator+=(const Tally& other);
  [[nodiscard]] bool clean() const { return wrongArrivals + dropped + beyondTolerance + wrongBits == 0; }
};

struct Findings {
  Tally tally{};
  std::string firstFault{};
};

/// Collective. Sends batch `round` of the workload's tokens there and back, and checks every row at both ends.
/// In even rounds the experts apply the weights and write into the heap. In odd rounds they write into ordinary
/// memory, and in the expert layout leave the weights to combine. The experts and the checks run on the host, on
/// copies if the exchange is on a GPU.
[[nodiscard]] Findings runRound(const Group& group, Exchange& exchange, const Workload& workload, int round,
                                const ProbeSeams& seams, Progress& progress);

}  // namespace crossdock::tools
