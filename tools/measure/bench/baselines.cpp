#include "measure/bench/baselines.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <filesystem>

#include "common/document/document.hpp"
#include "common/progress.hpp"
#include "common/text.hpp"
#include "measure/bench/mpi_baseline.hpp"
#include "measure/page/charts.hpp"

namespace crossdock::tools {
namespace {

/// Says how a result's `shape` differs from this run's, if it does.
std::optional<std::string> findOtherShape(const Node& shape, const Workload& workload, int ranks) {
  const std::initializer_list<std::pair<const char*, std::string>> fields{
      {"ranks", std::to_string(ranks)},
      {"hidden", std::to_string(workload.hidden)},
      {"experts", std::to_string(workload.experts)},
      {"topk", std::to_string(workload.topk)},
      {"layout", workload.layoutName()},
      {"dtype", std::string(workload.isScaled() ? "fp8" : nameOf(workload.dtype))},
      {"tokens", std::to_string(workload.tokens)}};
  for (const auto& [name, ours] : fields) {
    const std::string& theirs = shape.require(name).scalar();
    if (theirs != ours) return fmt::format("its {} is {}, but this run's is {}", name, inQuotes(theirs), ours);
  }
  return std::nullopt;
}

Contender contenderOf(const std::string& path, const Node& result) {
  const std::string file = std::filesystem::path(path).filename();
  const double seconds = roundTripSecondsIn(result);
  if (const Node* contestant = result.find("contestant")) {
    const std::string& name = contestant->scalar();
    return {name == "mpi"         ? "MPI"
            : name == "mpi-exact" ? "MPI, same bits"
                                  : "Memory floor",
            fmt::format("From {}, with uniform routing; not measured in this run.", file), seconds};
  }
  std::vector<std::string> traits;
  for (const char* key : {"version", "shape.device", "provider", "shape.reduction", "settings.routing.value"}) {
    if (const Node* trait = result.findPath(key); trait != nullptr && trait->isScalar())
      traits.push_back(trait->text());
  }
  return {file, fmt::format("An earlier run: {}.", joined(traits, ", ")), seconds};
}

void addResult(const std::string& path, std::span<const Workload> workloads, int ranks,
               std::vector<std::vector<Contender>>& baselines) {
  const Node result = readJson(path);
  const Contender contender = contenderOf(path, result);
  std::optional<std::string> difference;
  for (std::size_t i = 0; i < workloads.size(); ++i) {
    difference = findOtherShape(result.require("shape"), workloads[i], ranks);
    if (!difference) return baselines[i].push_back(contender);
  }
  rejectInput(fmt::format("--baseline {} cannot be compared: {}; measure it with the same shape", inQuotes(path),
                          difference.value_or("")));
}

Contender floorOf(const Measurement& measurement) {
  if (!measurement.floorSeconds) return {"Memory floor", "it is the CPU's, and this run was on GPUs."};
  return {"Memory floor",
          fmt::format("Only writing and summing as many rows{}. Same run.",
                      measurement.nodes > 1 ? ", with no network" : ""),
          measurement.floorSeconds};
}

}  // namespace

double roundTripSecondsIn(const Node& result) {
  const Node* time = result.find("round_trip_us");
  if (time == nullptr) {
    result.reject("there is no round_trip_us; give what `crossdock bench --json` or crossdock-bench-baseline printed");
  }
  if (const Node& version = result.require("format_version"); version.text() != "1") version.rejectWanting("1");
  const double microseconds = parseReal(time->text()).value_or(0);
  if (microseconds < 1e-3 || microseconds > 1e12) time->rejectWanting("a positive number of microseconds");
  return microseconds / 1e6;
}

std::vector<std::vector<Contender>> findBaselines(const JobFlags& flags, std::span<const std::string> files,
                                                  std::span<const Workload> workloads, const JobPlan& plan,
                                                  std::optional<std::int64_t> iterations) {
  if (!files.empty() && !flags.report) rejectInput("--baseline is shown only on the page; give --report FILE.html too");
  std::vector<std::vector<Contender>> baselines(workloads.size());
  if (!flags.report || (plan.launch && plan.launch->rank != 0)) return baselines;
  for (const std::string& path : files) addResult(path, workloads, plan.ranks, baselines);

  Progress progress;
  for (std::size_t i = 0; i < workloads.size(); ++i) {
    std::vector<Contender>& own = baselines[i];
    if (std::any_of(own.begin(), own.end(), [](const Contender& each) { return each.name == "MPI"; })) continue;
    progress.begin(fmt::format("{}: timing MPI", counted(workloads[i].tokens, "token")));
    own.insert(own.begin(), measureMpi(workloads[i], plan, iterations));
  }
  return baselines;
}

View viewOf(const Workload& workload, const Measurement& measurement, std::span<const Contender> baselines) {
  const double seconds = measurement.roundTripMicroseconds / 1e6;
  const auto bytes = [](std::int64_t count) { return formatBytes(static_cast<double>(count)); };
  View view{.label = fmt::format("{}, timed", counted(workload.tokens, "token")),
            .caption = workload.onGpus ? "On GPUs these are the host's phases, not the kernels'."
                                       : "They follow the timed ones, since reading the clock slows small calls.",
            .contenders = {{"Crossdock",
                            fmt::format("{}, {} a rank.", counted(measurement.iterations, "iteration"),
                                        counted(measurement.threads, "thread")),
                            seconds},
                           floorOf(measurement)},
            .activity = measurement.activity,
            .bytesPerRow = workload.hidden * sizeOf(workload.dtype)};
  view.contenders.insert(view.contenders.end(), baselines.begin(), baselines.end());

  const double rate = static_cast<double>(measurement.rowBytes) / measurement.ranks / seconds;
  view.tiles = {{"Round trip", formatSeconds(seconds),
                 fmt::format("{} out, {} back", formatSeconds(measurement.dispatchMicroseconds / 1e6),
                             formatSeconds(measurement.combineMicroseconds / 1e6))},
                {"Rows moved", rate < 1e9 ? formatAmount(rate / 1e6) + " MB/s" : formatAmount(rate / 1e9) + " GB/s",
                 "a rank, logical"}};
  if (measurement.nodes > 1) {
    view.tiles.push_back({"Sent between nodes", bytes(measurement.networkBytes),
                          fmt::format("the fewest is {}", bytes(measurement.minimumNetworkBytes))});
  }
  if (measurement.overheadBytes) {
    view.tiles.push_back({"Memory overhead", bytes(*measurement.overheadBytes),
                          fmt::format("beside {} of tensors", bytes(measurement.liveBytes))});
  }
  return view;
}

}  // namespace crossdock::tools
