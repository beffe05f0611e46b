#include <fmt/core.h>
#include <malloc.h>

#include <algorithm>
#include <chrono>
#include <cmath>

#include "common/progress.hpp"
#include "common/ranks/gather.hpp"
#include "common/text.hpp"
#include "hooks/system.hpp"
#include "measure/bench/bench.hpp"
#include "measure/bench/floor.hpp"
#include "measure/bench/round_trips.hpp"

namespace crossdock::tools {
namespace {

using Clock = std::chrono::steady_clock;

/// The slowest rank's microseconds in each iteration.
struct Series {
  std::vector<float> dispatch, combine, roundTrip;

  /// `laps` holds every rank's `count` laps.
  void append(const std::vector<Lap>& laps, std::size_t count) {
    const std::size_t first = dispatch.size();
    for (auto* times : {&dispatch, &combine, &roundTrip}) times->resize(first + count);
    for (std::size_t i = 0; i < laps.size(); ++i) {
      const std::size_t at = first + i % count;
      dispatch[at] = std::max(dispatch[at], laps[i].dispatchMicroseconds);
      combine[at] = std::max(combine[at], laps[i].combineMicroseconds);
      roundTrip[at] = std::max(roundTrip[at], laps[i].dispatchMicroseconds + laps[i].combineMicroseconds);
    }
  }
};

double median(std::vector<float> values) {
  std::sort(values.begin(), values.end());
  const double middle = (double{values[(values.size() - 1) / 2]} + values[values.size() / 2]) / 2;
  return std::round(middle * 1000) / 1000;
}

/// Says on rank 0's terminal what is being done.
using Stages = std::function<void(std::string_view)>;

/// Runs `count` iterations or, failing that, at least `least` and about `seconds` of them by rank 0's clock.
Series runSeries(const Group& group, RoundTrips& trips, std::optional<std::int64_t> count, std::int64_t least,
                 double seconds) {
  constexpr std::int64_t kLongestBlock = 1024;
  constexpr std::int64_t kMostUnasked = 20'000;
  const auto start = Clock::now();
  Series series;
  for (std::int64_t goal = count.value_or(least); std::ssize(series.dispatch) < goal;) {
    const std::vector<Lap> laps = trips.time(std::min(goal - std::ssize(series.dispatch), kLongestBlock));
    series.append(gatherArrays(group, laps), laps.size());
    if (count) continue;
    const double elapsed = gather(group, std::chrono::duration<double>(Clock::now() - start).count()).front();
    const std::int64_t done = std::ssize(series.dispatch);
    goal = std::min({static_cast<std::int64_t>(static_cast<double>(done) * seconds / elapsed), 8 * done, kMostUnasked});
  }
  return series;
}

void timeRoundTrips(const Group& group, RoundTrips& trips, const BenchMethod& method, const Stages& begin,
                    Measurement& result) {
  begin("warming up");
  result.warmup = std::ssize(runSeries(group, trips, method.warmup, 3, method.seconds / 4).dispatch);
  begin("timing");
  const Series series = runSeries(group, trips, method.iterations, 5, method.seconds);
  result.iterations = std::ssize(series.dispatch);
  result.dispatchMicroseconds = median(series.dispatch);
  result.combineMicroseconds = median(series.combine);
  result.roundTripMicroseconds = median(series.roundTrip);
}

/// One rank's bytes.
struct Usage {
  double rows = 0;
  double network = 0;
  double minimumNetwork = 0;
  std::int64_t staging = 0;
  std::int64_t live = 0;
  std::int64_t overhead = -1;  ///< Negative if unknown.
};

/// Counts in further round trips, because the timed ones are mixed with barriers.
Usage countBytes(const BenchData& data, Exchange& exchange, RoundTrips& trips, std::int64_t iterations) {
  constexpr std::int64_t kMostTrips = 64;
  const std::int64_t count = exchange.nodes() == 1 ? 1 : std::min({std::ssize(data.batches), iterations, kMostTrips});
  const auto mean = [&](auto total) { return static_cast<double>(total) / static_cast<double>(count); };
  Usage usage;
  const std::uint64_t before = exchange.statistics().networkBytesSent;
  for (std::int64_t batch = 0; batch < count; ++batch) {
    trips.runBare(batch);
    usage.minimumNetwork += mean(data.minimumNetworkBytes(batch, exchange));
  }
  usage.network = mean(exchange.statistics().networkBytesSent - before);
  usage.rows = trips.meanRows() * static_cast<double>(data.rows.values.rowBytes() + data.out.rowBytes());
  usage.staging = static_cast<std::int64_t>(exchange.transport().stagingBytes);
  usage.live = data.liveBytes() + trips.receivedBytes() + trips.expertBytes();
  return usage;
}

void addUp(const std::vector<Usage>& ofRank, Measurement& result) {
  Usage all;
  bool known = true;
  for (const Usage& usage : ofRank) {
    all = {all.rows + usage.rows,
           all.network + usage.network,
           all.minimumNetwork + usage.minimumNetwork,
           std::max(all.staging, usage.staging),
           std::max(all.live, usage.live),
           std::max(all.overhead, usage.overhead)};
    known = known && usage.overhead >= 0;
  }
  result.rowBytes = std::llround(all.rows);
  result.networkBytes = std::llround(all.network);
  result.minimumNetworkBytes = std::llround(all.minimumNetwork);
  result.stagingBytes = all.staging;
  result.liveBytes = all.live;
  if (known) result.overheadBytes = all.overhead;
}

void addWhatReportsShow(const Group& group, const JobPlan& plan, const BenchData& data, Exchange& exchange,
                        RoundTrips& trips, const Stages& begin, Measurement& result) {
  constexpr std::int64_t kMostProfiled = 1000;
  const std::int64_t count = std::min(result.iterations, kMostProfiled);
  begin("profiling");
  const std::vector<std::int64_t> earlierLoads = gatherExpertLoads(group, exchange);
  trips.profile(count);
  result.activity = gatherActivity(group, exchange, count, earlierLoads);
  if (data.workload.onGpus) return;
  begin("timing the memory floor");
  const std::vector<int> clockOfRank = plan.launch ? exchange.nodeOfRank() : std::vector<int>(group.size);
  result.floorSeconds = measureFloor(group, data, exchange, clockOfRank, result.iterations);
}

void failTogether(const Group& group, const std::optional<std::string>& problem) {
  const auto problems = gatherMessages(group, problem.value_or(""));
  if (!problems.empty()) throw Error(ErrorCode::kMismatch, problems.front(), {}, 0);
}

}  // namespace

Measurement measure(const Group& group, const JobPlan& plan, const Workload& workload, const BenchMethod& method,
                    ExchangeOptions options) {
  const Progress progress(group.rank == 0);
  const Stages begin = [&](std::string_view stage) {
    progress.begin(fmt::format("{}: {}", counted(workload.tokens, "token"), stage));
  };
  begin("setting up");
  options.placement = workload.placementOn(group.size);
  GpuUse gpus = takeDevice(group, workload, options);
  const BenchData data(workload, group, options.device);
  // Freed memory that is still resident would hide the exchange's allocations.
  malloc_trim(0);
  const auto baseline = hooks::privateMemory();

  Exchange exchange(group, options);
  failTogether(group, plan.findWrongNodes(group, exchange.nodeOfRank()));
  Measurement result{.tokens = workload.tokens,
                     .ranks = group.size,
                     .nodes = exchange.nodes(),
                     .threads = exchange.threads(),
                     .provider = exchange.transport().provider,
                     .gpuPath = gpuPathsOf(group, exchange),
                     .gpus = std::move(gpus)};
  RoundTrips trips(data, exchange, method.input);
  timeRoundTrips(group, trips, method, begin, result);
  begin("checking");
  result.expertLoads = gatherExpertLoads(group, exchange);
  failTogether(group, data.findWrongToken(trips.lastBatch(), exchange));

  Usage usage = countBytes(data, exchange, trips, result.iterations);
  // On a GPU, only the GPU's memory counts, of which nothing but the experts' tensor may lie outside the heap.
  std::optional<std::int64_t> outsideHeap;
  if (const auto peak = trips.peakPrivateBytes(); peak && baseline) outsideHeap = *peak - *baseline;
  if (workload.onGpus) outsideHeap = trips.hasOrdinaryExperts() ? trips.expertBytes() : 0;
  if (outsideHeap) {
    // The private pool is part of the process's private memory already.
    const HeapUsage heap = exchange.statistics().heap;
    const std::size_t shared =
        method.input != CombineInput::kHeap && !workload.onGpus ? heap.windows : heap.peakCommitted;
    const auto held = static_cast<std::int64_t>(shared) + *outsideHeap - trips.sharedInputBytes();
    usage.overhead = std::max<std::int64_t>(held - trips.receivedBytes() - trips.expertBytes(), 0);
  }
  addUp(gather(group, usage), result);
  if (method.forReport) addWhatReportsShow(group, plan, data, exchange, trips, begin, result);
  return result;
}

}  // namespace crossdock::tools
