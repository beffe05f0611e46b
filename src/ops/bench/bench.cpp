#include "ops/bench/bench.hpp"

#include <fmt/core.h>

#include <algorithm>

#include "ops/json.hpp"
#include "ops/launch/run_job.hpp"
#include "ops/text.hpp"

namespace crossdock::ops {
namespace {

BenchMethod resolveMethod(const BenchFlags& flags, Settings& settings) {
  constexpr std::int64_t kMaxIterations = 10'000'000;
  BenchMethod method;
  const Given input = flagOrDefault("--combine-input", flags.combineInput, "heap");
  method.ordinaryInput = settings.addChoice("combine_input", input, {"heap", "ordinary"}) == "ordinary";
  if (const auto given = fromFlag("--iterations", flags.iterations)) {
    method.iterations = settings.addInteger("iterations", *given, 1, kMaxIterations);
  }
  if (const auto given = fromFlag("--warmup", flags.warmup)) {
    method.warmup = settings.addInteger("warmup", *given, 0, kMaxIterations);
  }
  return method;
}

/// A decoding step, a small batch and a training batch, as far as they are modest for a machine.
std::vector<Workload> sweepOf(Workload workload, const JobPlan& plan, Settings& settings) {
  constexpr double kModestBytes = 4e9;
  std::vector<Workload> sweep;
  std::vector<std::string> names;
  for (const int tokens : {8, 128, 4096}) {
    workload.tokens = tokens;
    if (!sweep.empty() && workload.bytesPerRank(plan.ranks) * plan.localRanks() > kModestBytes) break;
    sweep.push_back(workload);
    names.push_back(std::to_string(tokens));
  }
  for (Setting& setting : settings.values) {
    if (setting.name == "tokens") setting.value = joined(names, ", ");
  }
  return sweep;
}

std::string formatTime(double microseconds) {
  if (microseconds < 1000) return fmt::format("{:.1f} us", microseconds);
  return fmt::format("{:.{}f} ms", microseconds / 1000, microseconds < 100'000 ? 2 : 0);
}

std::string toText(const Workload& workload, const std::vector<Measurement>& sweep) {
  const Measurement& first = sweep.front();
  const auto bytes = [](std::int64_t count) { return formatBytes(static_cast<double>(count)); };
  std::vector<std::vector<std::string>> rows{
      {"tokens", "dispatch", "combine", "round trip", "GB/s/rank", "live", "overhead"}};
  if (first.nodes > 1) rows[0].insert(rows[0].end(), {"network", "minimum"});
  for (const Measurement& m : sweep) {
    rows.push_back({std::to_string(m.tokens), formatTime(m.dispatchMicroseconds), formatTime(m.combineMicroseconds),
                    formatTime(m.roundTripMicroseconds),
                    fmt::format("{:.1f}", static_cast<double>(m.rowBytes) / m.ranks / m.roundTripMicroseconds / 1000),
                    bytes(m.liveBytes), m.overheadBytes ? bytes(*m.overheadBytes) : "unknown"});
    if (m.nodes > 1) rows.back().insert(rows.back().end(), {bytes(m.networkBytes), bytes(m.minimumNetworkBytes)});
  }
  std::string job = fmt::format("{} on {}", counted(first.ranks, "rank"), counted(first.nodes, "node"));
  if (first.nodes > 1)
    job += fmt::format(" over {}, with {} of staging a rank", first.provider, bytes(first.stagingBytes));
  if (!first.gpuPath.empty()) job += fmt::format("; rows reach the NIC through {}", first.gpuPath);
  if (workload.onGpus) job += '\n' + first.gpus.describe();
  return fmt::format(
      "{}\n{}\n\n{}\nTimes are medians of the slowest rank. GB/s is logical: rows delivered and rows summed.\n", job,
      workload.describeRows(), formatTable(rows, Align::kRight));
}

}  // namespace

ExitCode runBench(const BenchFlags& flags, const Publish& publish) {
  const auto prepare = [&](const JobPlan& plan, Settings& settings) -> RankWork {
    const Workload workload = resolveWorkload(flags.workload, settings);
    BenchMethod method = resolveMethod(flags, settings);
    const auto sweep = flags.sweep && !workload.tokensGiven ? sweepOf(workload, plan, settings) : std::vector{workload};
    if (sweep.size() > 1) method.seconds /= 2;
    requireMemoryFor(sweep.back(), plan.ranks, plan.localRanks());

    return [sweep, method, &plan, &settings](const Group& group) {
      ExchangeOptions options = plan.exchangeOptions(group.rank, sweep.back().experts);
      options.log = [](const std::string&) {};  // The report names the provider.
      std::vector<Measurement> results;
      results.reserve(sweep.size());
      for (const Workload& each : sweep) results.push_back(measure(group, plan, each, method, options));
      return Report{ExitCode::kPass, toText(sweep.back(), results),
                    toJson(sweep.back(), method, results.back(), settings)};
    };
  };
  return runJob("bench", flags.job, prepare, publish);
}

}  // namespace crossdock::ops
