#include "measure/probe/probe.hpp"

#include <fmt/core.h>

#include <algorithm>

#include "common/progress.hpp"
#include "common/ranks/gather.hpp"
#include "common/text.hpp"
#include "measure/bench/baselines.hpp"
#include "measure/launch/run_job.hpp"

namespace crossdock::tools {
namespace {

/// The second round runs in memory that the first has used, and takes the other path through combine.
constexpr int kRounds = 2;

/// A round in which each rank has one expert and sends to the next node, whatever the user's shape and routing.
Workload fillerFor(const Workload& workload, const std::vector<int>& nodeOfRank) {
  constexpr int kHidden = 2048;
  const std::vector<int> sizes = nodeSizesOf(nodeOfRank);
  std::vector<std::vector<int>> members(sizes.size());
  for (int rank = 0; rank < std::ssize(nodeOfRank); ++rank) members[nodeOfRank[rank]].push_back(rank);
  RoutingFile trace;
  trace.topk = 1;
  for (const int node : nodeOfRank) {
    const std::vector<int>& next = members[(node + 1) % members.size()];
    trace.ids.push_back(next[trace.rows++ % std::ssize(next)]);
  }
  const std::size_t bytesPerToken = kHidden * sizeOf(DType::kBF16) * *std::min_element(sizes.begin(), sizes.end());
  return {.hidden = kHidden,
          .experts = static_cast<int>(nodeOfRank.size()),
          .topk = 1,
          .tokens = static_cast<std::int64_t>(kBytesPerNode / bytesPerToken + 1),
          .seed = workload.seed,
          .routing = {.file = std::make_shared<RoutingFile>(std::move(trace))}};
}

bool sentEnough(const FabricEvidence& evidence) {
  return !evidence.tested() || std::all_of(evidence.nodes.begin(), evidence.nodes.end(),
                                           [](const NodeTraffic& node) { return node.bytesSent >= kBytesPerNode; });
}

/// Collective. Every rank gets all ranks' objections, and so reaches the same verdict.
void objectTogether(const Group& group, const std::string& mine, std::vector<Objection>& objections) {
  std::vector<std::string> reasons = gatherMessages(group, mine);
  reasons.erase(std::unique(reasons.begin(), reasons.end()), reasons.end());
  for (const std::string& reason : reasons) objections.push_back({ExitCode::kFail, reason});
}

ExchangeOptions quietOptions(const Group& group, const JobPlan& plan, const Workload& workload) {
  ExchangeOptions options = plan.exchangeOptions(group.rank, workload.experts);
  options.placement = workload.placementOn(group.size);
  options.log = [](const std::string&) {};  // The report names the provider.
  return options;
}

ProbeResult probe(const Group& group, const JobPlan& plan, const Workload& workload, const ProbeFlags& flags,
                  const ProbeSeams& seams) {
  Progress progress(group.rank == 0);
  progress.begin("setting up");
  ExchangeOptions options = quietOptions(group, plan, workload);
  GpuUse gpus = takeDevice(group, workload, options);
  Exchange exchange(group, options);
  exchange.setProfiling(flags.job.report.has_value());
  const std::vector<int> nodeOfRank = exchange.nodeOfRank();
  ProbeResult result{.nodeSizes = nodeSizesOf(nodeOfRank), .ranks = group.size, .gpus = std::move(gpus)};

  const auto bytesSent = [&] { return exchange.statistics().networkBytesSent; };
  const TrafficMeter meter(group, {exchange.transport(), nodeOfRank, bytesSent}, seams.readCounters);
  Findings mine;
  const auto run = [&](const Workload& shape) {
    Findings found = runRound(group, exchange, shape, result.rounds, seams, progress);
    if (result.rounds++ >= kRounds) found.tally.digest = 0;  // Or it would depend on the split into nodes.
    mine.tally += found.tally;
    if (mine.firstFault.empty()) mine.firstFault = found.firstFault;
  };
  while (result.rounds < kRounds) run(workload);
  result.expertLoads = gatherExpertLoads(group, exchange);
  if (flags.job.report) result.activity = gatherActivity(group, exchange, kRounds);
  if (!sentEnough(meter.read())) run(fillerFor(workload, nodeOfRank));
  progress.begin("reading the NICs' counters");
  result.fabric = meter.readSettled();
  result.fabric.transport.gpuPath = gpuPathsOf(group, exchange);

  for (const Tally& tally : gather(group, mine.tally)) result.tally += tally;
  objectTogether(group, mine.firstFault, result.objections);
  objectTogether(group, plan.findWrongNodes(group, nodeOfRank).value_or(""), result.objections);
  for (const Objection& objection : judgeCounters(result.fabric)) result.objections.push_back(objection);
  const Flag& provider = flags.requireProvider;
  if (const auto objection = provider ? judgeProvider(result.fabric, *provider) : std::nullopt) {
    result.objections.push_back(*objection);
  }
  if (plan.standsInForMachines && plan.nodes) {
    result.objections.push_back(
        {ExitCode::kInconclusive,
         fmt::format("{} asks for {} nodes, but with no launcher they were only simulated here; start the probe under "
                     "a launcher, or give --nodes if simulation is meant",
                     plan.nodes->origin, plan.nodes->count)});
  }
  return result;
}

/// Collective. The probe's own rounds are cold and mostly checking, so a job that works is also timed, briefly.
Page completePage(const Group& group, const JobPlan& plan, const Workload& workload, const ProbeResult& result,
                  std::span<const Contender> baselines) {
  Page page = toPage(workload, result);
  page.job.push_back(plan.describeCrowding());
  if (result.verdict() == ExitCode::kFail) return page;
  const BenchMethod method{.seconds = 0.25, .forReport = true};
  const Measurement timed = measure(group, plan, workload, method, quietOptions(group, plan, workload));
  page.views.push_back(viewOf(workload, timed, baselines));
  return page;
}

}  // namespace

ExitCode ProbeResult::verdict() const {
  if (!tally.clean() || anyFails(objections)) return ExitCode::kFail;
  return objections.empty() ? ExitCode::kPass : ExitCode::kInconclusive;
}

std::string ProbeResult::digest() const { return fmt::format("{:016x}", tally.digest); }

ExitCode runProbe(const ProbeFlags& flags, const Publish& publish, const ProbeSeams& seams) {
  const auto prepare = [&](const JobPlan& plan, Settings& settings) -> RankWork {
    const Workload workload = resolveWorkload(flags.workload, plan.ranks, settings);
    if (const Flag& provider = flags.requireProvider) {
      if (folded(*provider).empty()) {
        rejectInput(
            fmt::format("--require-provider is {}; name one, such as efa, verbs, tcp or nccl", inQuotes(*provider)));
      }
      settings.values.push_back({"require_provider", *provider, "--require-provider"});
    }
    requireMemoryFor(workload, plan.ranks, plan.localRanks());
    const auto baselines = findBaselines(flags.job, flags.baselines, {&workload, 1}, plan).front();
    return [&, workload, baselines](const Group& group) {
      const ProbeResult result = probe(group, plan, workload, flags, seams);
      Report report{result.verdict(), toText(workload, result), toJson(workload, result, settings)};
      if (!flags.job.report) return report;
      const Page page = completePage(group, plan, workload, result, baselines);
      if (group.rank == 0) report.html = toHtml(page, report, settings);
      return report;
    };
  };
  return runJob("probe", flags.job, prepare, publish);
}

}  // namespace crossdock::tools
