#include "measure/balance/recorded_loads.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <span>
#include <utility>

#include "common/document/document.hpp"
#include "common/input/csv.hpp"
#include "common/input/text_file.hpp"
#include "common/model/labels.hpp"
#include "common/text.hpp"
#include "crossdock/placement.hpp"

namespace crossdock::tools {
namespace {

/// Adds a list of counts to `loads`, which is empty or as long.
void addCounts(std::vector<std::int64_t>& loads, const Node& counts, std::optional<int> experts) {
  const std::size_t size = counts.items().size();
  if (experts && *experts != std::ssize(counts.items())) {
    counts.reject(fmt::format("there are loads of {}, but --experts is {}; leave it out",
                              counted(std::ssize(counts.items()), "expert"), *experts));
  }
  if (loads.empty()) loads.resize(size);
  if (size == 0 || size > kMaxExperts || size != loads.size()) {
    counts.reject(fmt::format("this list has {} counts; give equally many in each, from 1 to {}", size, kMaxExperts));
  }
  for (std::size_t expert = 0; expert < size; ++expert) {
    // Anything that is cut here is refused later.
    loads[expert] = std::min(loads[expert] + counts.items()[expert].integer(0, Placement::kMaxTotalLoad),
                             2 * Placement::kMaxTotalLoad);
  }
}

/// SGLang's counts by layer and expert, or by step, layer and expert.
RecordedLoads fromSglang(const Node& counts, const RowChoice& choice, std::optional<int> experts) {
  const auto firstOf = [](const Node& list) -> const Node& {
    if (list.items().empty()) list.reject("this list is empty; record some tokens");
    return list.items().front();
  };
  const auto steps = firstOf(firstOf(counts)).isList() ? std::span(counts.items()) : std::span(&counts, 1);
  const std::vector<Node>& first = steps.front().items();
  const std::size_t width = std::max<std::size_t>(first.front().items().size(), 1);
  if (first.size() > kMaxExpertsOfLayers / width) {
    counts.reject(fmt::format("there are more than {} experts in all layers; split the file", kMaxExpertsOfLayers));
  }
  RecordedLoads recorded;
  for (std::size_t layer = 0; layer < first.size(); ++layer) {
    if (choice.layer && *choice.layer != std::to_string(layer)) continue;
    LayerLoads& sum = recorded.layers.emplace_back(LayerLoads{std::to_string(layer), std::vector<std::int64_t>(width)});
    for (const Node& step : steps) {
      if (step.items().size() != first.size()) step.reject(fmt::format("give {} layers in every step", first.size()));
      addCounts(sum.loads, step.items()[layer], experts);
    }
  }
  if (recorded.layers.empty()) {
    counts.reject(fmt::format("there is no layer {}; give --layer from 0 to {}", inQuotes(choice.layer.value_or("")),
                              first.size() - 1));
  }
  return recorded;
}

RecordedLoads fromReport(const Node& report, const RowChoice& choice, std::optional<int> experts) {
  if (const Node* counts = report.find("logical_count")) return fromSglang(*counts, choice, experts);
  const Node* loads = report.find("expert_loads");
  if (loads == nullptr || loads->isNull()) {
    report.reject(
        R"(there are no "expert_loads"; give the report of a whole run of `crossdock probe --json`, SGLang's "logical_count", or CSV)");
  }
  RecordedLoads recorded{.layers = std::vector<LayerLoads>(1)};
  addCounts(recorded.layers[0].loads, *loads, experts);
  for (const char* key : {"ranks", "shape.ranks"}) {
    if (const Node* ranks = report.findPath(key)) recorded.ranks = ranks->integer(1, Placement::kMaxRanks);
  }
  return recorded;
}

LayerLoads countLoads(const RoutingFile& file, int experts) {
  LayerLoads result{file.layer, std::vector<std::int64_t>(experts)};
  for (const std::int32_t expert : file.ids) {
    if (expert >= 0) ++result.loads[expert];
  }
  // Anything that is cut here is refused later, but would not fit the type.
  std::transform(file.loads.begin(), file.loads.end(), result.loads.begin(),
                 [](double load) { return static_cast<std::int64_t>(std::min(load, 2.0 * Placement::kMaxTotalLoad)); });
  return result;
}

RecordedLoads fromRouting(const std::string& path, const std::vector<RoutingFile>& files, std::optional<int> experts) {
  const RoutingFile& widest = *std::max_element(
      files.begin(), files.end(), [](const auto& a, const auto& b) { return a.highestExpert < b.highestExpert; });
  const int count = experts.value_or(widest.highestExpert + 1);
  if (widest.highestExpert >= count) {
    rejectInput(fmt::format("{}, line {}: expert {} does not exist among {} (--experts), which count from 0", path,
                            widest.lineOfHighest, widest.highestExpert, count));
  }
  if (count * std::ssize(files) > kMaxExpertsOfLayers) {
    rejectInput(fmt::format("{}: {} layers of {} experts are more than {} in all; split the file, or give --layer",
                            path, files.size(), count, kMaxExpertsOfLayers));
  }
  RecordedLoads recorded;
  for (const RoutingFile& file : files) recorded.layers.push_back(countLoads(file, count));
  if (std::any_of(files.begin(), files.end(), [](const RoutingFile& file) { return file.repeatsExperts; })) {
    recorded.notes.emplace_back("where an expert has several rows, such as one for each domain, they are added up");
  }
  // A mistyped layer or domain shows as a row too few.
  const auto isPartial = [&](const RoutingFile& file) { return !file.isTrace() && file.rows % count != 0; };
  if (const auto partial = std::find_if(files.begin(), files.end(), isPartial); partial != files.end()) {
    recorded.notes.push_back(fmt::format("{} has {} for {}; a row that is missing counts as no load",
                                         partial->layer ? "layer " + inQuotes(*partial->layer) : "the file",
                                         counted(partial->rows, "row"), counted(count, "expert")));
  }
  if (!experts && widest.isTrace()) {
    recorded.notes.push_back(
        fmt::format("the trace names no expert from {} on; if there are more, give --experts", count));
  }
  return recorded;
}

void requireUsable(const std::string& path, const LayerLoads& layer) {
  const std::string where = layer.layer ? fmt::format("{}, layer {}", path, inQuotes(*layer.layer)) : path;
  std::int64_t total = 0;
  for (const std::int64_t load : layer.loads) {
    total += load;
    if (total > Placement::kMaxTotalLoad) rejectInput(where + ": the counts total more than 2^53; scale them down");
  }
  if (total == 0)
    rejectInput(where + ": no expert was ever chosen, so there is nothing to balance; record some tokens");
}

/// Dense layers have no loads.
void dropIdleLayers(RecordedLoads& recorded) {
  const auto isIdle = [](const LayerLoads& layer) {
    return std::all_of(layer.loads.begin(), layer.loads.end(), [](std::int64_t load) { return load == 0; });
  };
  if (std::all_of(recorded.layers.begin(), recorded.layers.end(), isIdle)) return;
  std::vector<std::string> names;
  for (const LayerLoads& layer : recorded.layers) {
    if (isIdle(layer)) names.push_back(inQuotes(layer.layer.value_or("")));
  }
  std::erase_if(recorded.layers, isIdle);
  if (!names.empty()) recorded.notes.push_back("layers without any load get no placement: " + joined(names, ", "));
}

}  // namespace

RecordedLoads readRecordedLoads(const std::string& path, const RowChoice& choice, std::optional<int> experts) {
  std::string text = readTextFile(path, CsvReader::kMaxBytes);
  const bool isReport = trimmed(text).starts_with('{') || trimmed(text).starts_with("//");
  RecordedLoads recorded = isReport ? fromReport(parseJson(text, Place::of(path)), choice, experts)
                                    : fromRouting(path, parseRoutingLayers(path, std::move(text), choice), experts);
  if (isReport && choice.domain)
    rejectInput(fmt::format("{} is a report, which has no domains; leave out --domain", path));
  if (choice.layer && !recorded.layers.front().layer) {
    rejectInput(fmt::format("{} has no column called layer; leave out --layer", path));
  }
  dropIdleLayers(recorded);
  for (const LayerLoads& layer : recorded.layers) requireUsable(path, layer);
  return recorded;
}

}  // namespace crossdock::tools
