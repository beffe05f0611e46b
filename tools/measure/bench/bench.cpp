#include "measure/bench/bench.hpp"

#include <fmt/core.h>

#include <algorithm>

#include "common/text.hpp"
#include "measure/bench/baselines.hpp"
#include "measure/launch/run_job.hpp"

namespace crossdock::tools {
namespace {

BenchMethod resolveMethod(const BenchFlags& flags, Settings& settings) {
  constexpr std::int64_t kMaxIterations = 10'000'000;
  BenchMethod method{.forReport = flags.job.report.has_value()};
  const Given input = flagOrDefault("--combine-input", flags.combineInput, "result");
  const std::vector<std::string_view> names(kCombineInputNames.begin(), kCombineInputNames.end());
  const std::string chosen = settings.addChoice("combine_input", input, names);
  method.input = static_cast<CombineInput>(std::find(names.begin(), names.end(), chosen) - names.begin());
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

std::string describeJob(const Measurement& measurement) {
  std::string job = fmt::format("{} on {}", counted(measurement.ranks, "rank"), counted(measurement.nodes, "node"));
  if (measurement.nodes > 1) {
    job += fmt::format(" over {}, with {} of staging a rank", measurement.provider,
                       formatBytes(static_cast<double>(measurement.stagingBytes)));
  }
  if (!measurement.gpuPath.empty()) job += fmt::format("; rows reach the NIC through {}", measurement.gpuPath);
  return job;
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
  std::string job = describeJob(first);
  if (workload.onGpus) job += '\n' + first.gpus.describe();
  return fmt::format(
      "{}\n{}\n\n{}\nTimes are medians of the slowest rank. GB/s is logical: rows delivered and rows summed.\n", job,
      workload.describeRows(), formatTable(rows, Align::kRight));
}

Page pageOf(const JobPlan& plan, const std::vector<Workload>& sweep, const std::vector<Measurement>& results,
            const std::vector<std::vector<Contender>>& baselines) {
  Page page{"bench",
            {fmt::format("{}; {}", describeJob(results.front()), results.front().gpus.describe()),
             sweep.front().describeRows(), plan.describeCrowding()}};
  for (std::size_t i = 0; i < sweep.size(); ++i) page.views.push_back(viewOf(sweep[i], results[i], baselines[i]));
  return page;
}

}  // namespace

ExitCode runBench(const BenchFlags& flags, const Publish& publish) {
  const auto prepare = [&](const JobPlan& plan, Settings& settings) -> RankWork {
    const Workload workload = resolveWorkload(flags.workload, plan.ranks, settings);
    BenchMethod method = resolveMethod(flags, settings);
    const auto sweep = flags.sweep && !workload.tokensGiven ? sweepOf(workload, plan, settings) : std::vector{workload};
    if (sweep.size() > 1) method.seconds /= 2;
    requireMemoryFor(sweep.back(), plan.ranks, plan.localRanks());
    const auto baselines = findBaselines(flags.job, flags.baselines, sweep, plan, method.iterations);

    return [sweep, method, baselines, &plan, &settings](const Group& group) {
      ExchangeOptions options = plan.exchangeOptions(group.rank, sweep.back().experts);
      options.log = [](const std::string&) {};  // The report names the provider.
      std::vector<Measurement> results;
      results.reserve(sweep.size());
      for (const Workload& each : sweep) results.push_back(measure(group, plan, each, method, options));
      Report report{ExitCode::kPass, toText(sweep.back(), results),
                    toJson(sweep.back(), method, results.back(), settings)};
      if (method.forReport && group.rank == 0)
        report.html = toHtml(pageOf(plan, sweep, results, baselines), report, settings);
      return report;
    };
  };
  return runJob("bench", flags.job, prepare, publish);
}

}  // namespace crossdock::tools
