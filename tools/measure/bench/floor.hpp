#pragma once

#include <cstdint>
#include <span>

#include "crossdock/exchange.hpp"
#include "measure/bench/round_trips.hpp"

namespace crossdock::tools {

/// Collective, on the CPU. The seconds of a round trip in which nothing is planned, signalled or shared: all ranks at
/// once write the rows that their tokens become, in sequence, to their own memory, and then sum them into `data.out`.
/// It uses the exchange's kernels and as many threads, and the fastest mix of cached and streaming stores.
///
/// Ranks with equal `clockOfRank` share a clock, and their time runs from the first one's start to the last one's end.
/// Timed singly, ranks that take turns on a core would each seem to have it to themselves.
[[nodiscard]] double measureFloor(const Group& group, const BenchData& data, Exchange& exchange,
                                  std::span<const int> clockOfRank, std::int64_t iterations);

}  // namespace crossdock::tools
