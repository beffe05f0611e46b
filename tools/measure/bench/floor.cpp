#include "measure/bench/floor.hpp"

#include <algorithm>
#include <array>
#include <cstring>
#include <map>
#include <utility>
#include <vector>

#include "common/ranks/gather.hpp"
#include "hooks/rows.hpp"
#include "hooks/system.hpp"

namespace crossdock::tools {
namespace {

class MemoryFloor {
 public:
  MemoryFloor(const BenchData& data, const Placement& placement, int threads) : data_(data), workers_(threads) {
    std::int64_t most = 0;
    for (const TokenChoices& batch : data.batches) {
      most = std::max(most, starts_.emplace_back(rowStartsOf(batch.ids, placement)).back());
    }
    written_ = zeroed(data.rows.values.dtype, most);
    summed_ = data.workload.isScaled() ? zeroed(data.out.dtype, most) : written_;
  }

  void roundTrip(hooks::Store rowStore, hooks::Store sumStore) {
    batch_ = (batch_ + 1) % starts_.size();
    const std::vector<std::int64_t>& starts = starts_[batch_];
    const Workload& shape = data_.workload;
    const std::size_t rowsPerToken = starts.back() / shape.tokens + 1;
    workers_.forEach(
        0, shape.tokens, shape.tokens * rowsPerToken * written_.rowBytes(), [&](int, auto first, auto last) {
          std::array<std::byte*, kMaxTopk> targets;
          for (std::int64_t token = first; token < last; ++token) {
            const std::size_t count = starts[token + 1] - starts[token];
            for (std::size_t i = 0; i < count; ++i) targets[i] = written_.row(starts[token] + i);
            hooks::copyRow(data_.rows.values.row(token), {targets.data(), count}, written_.rowBytes(), rowStore);
          }
          hooks::fenceStores();
        });
    workers_.forEach(
        0, shape.tokens, shape.tokens * rowsPerToken * summed_.rowBytes(), [&](int, auto first, auto last) {
          const hooks::IeeeMode mode;
          thread_local std::array<hooks::Term, kMaxTopk> terms;
          for (std::int64_t token = first; token < last; ++token) {
            const std::size_t count = starts[token + 1] - starts[token];
            const float* weights = data_.batches[batch_].weights.row<float>(token);
            for (std::size_t i = 0; i < count; ++i) {
              terms[i] = {summed_.row(starts[token] + i), shape.layout == Layout::kExpert ? weights[i] : 1};
            }
            hooks::sumRows(summed_.dtype, {terms.data(), count}, data_.out.row(token), shape.hidden, sumStore);
          }
          hooks::fenceStores();
        });
  }

 private:
  /// Each token's first row, and then their number: a row for each expert or for each rank, as the layout has it.
  [[nodiscard]] std::vector<std::int64_t> rowStartsOf(const Tensor& ids, const Placement& placement) const {
    std::vector<std::int64_t> starts{0};
    std::vector<std::int64_t> lastVisitor(placement.ranks(), -1);
    for (std::int64_t token = 0; token < ids.rows; ++token) {
      starts.push_back(starts.back());
      for (const int expert : std::span(ids.row<std::int32_t>(token), ids.cols)) {
        if (expert < 0) continue;
        const bool newRank = std::exchange(lastVisitor[placement.rankOf(expert)], token) != token;
        if (newRank || data_.workload.layout == Layout::kExpert) ++starts.back();
      }
    }
    return starts;
  }

  [[nodiscard]] Tensor zeroed(DType dtype, std::int64_t rows) const {
    Tensor tensor = Tensor::empty(dtype, rows, data_.workload.hidden);
    if (rows > 0) std::memset(tensor.data, 0, rows * tensor.rowBytes());
    return tensor;
  }

  const BenchData& data_;
  hooks::Workers workers_;
  std::vector<std::vector<std::int64_t>> starts_;  // Per batch.
  std::size_t batch_ = 0;
  Tensor written_;
  Tensor summed_;  // The same, unless the rows come back in another type.
};

struct FloorLap {
  hooks::Clock::time_point start;
  hooks::Clock::time_point end;
};

/// `laps` holds each rank's in turn.
double medianOfLongest(const std::vector<FloorLap>& laps, std::span<const int> clockOfRank) {
  std::vector<double> seconds(laps.size() / clockOfRank.size());
  for (std::size_t lap = 0; lap < seconds.size(); ++lap) {
    std::map<int, FloorLap> ofClock;
    for (std::size_t rank = 0; rank < clockOfRank.size(); ++rank) {
      const FloorLap& own = laps[rank * seconds.size() + lap];
      FloorLap& all = ofClock.try_emplace(clockOfRank[rank], own).first->second;
      all = {std::min(all.start, own.start), std::max(all.end, own.end)};
      seconds[lap] = std::max(seconds[lap], hooks::toSeconds(all.end - all.start));
    }
  }
  std::sort(seconds.begin(), seconds.end());
  return seconds[seconds.size() / 2];
}

}  // namespace

double measureFloor(const Group& group, const BenchData& data, Exchange& exchange, std::span<const int> clockOfRank,
                    std::int64_t iterations) {
  using hooks::Store;
  exchange.trim();  // The floor's rows take the place of those in the pools.
  MemoryFloor floor(data, exchange.placement(), exchange.threads());
  std::vector<FloorLap> laps(std::clamp<std::int64_t>(iterations / 8, 3, 255));
  std::vector<double> medians;
  for (const Store rowStore : {Store::kCached, Store::kStreaming}) {
    for (const Store sumStore : {Store::kCached, Store::kStreaming}) {
      floor.roundTrip(rowStore, sumStore);  // A short one depends on what the last left in the cache.
      for (FloorLap& lap : laps) {
        exchange.barrier();
        lap.start = hooks::Clock::now();
        floor.roundTrip(rowStore, sumStore);
        lap.end = hooks::Clock::now();
      }
      medians.push_back(medianOfLongest(gatherArrays(group, laps), clockOfRank));
    }
  }
  return *std::min_element(medians.begin(), medians.end());
}

}  // namespace crossdock::tools
