#include "measure/balance/command.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <filesystem>
#include <numeric>

#include "common/document/document.hpp"
#include "common/model/model.hpp"
#include "common/model/placement_file.hpp"
#include "common/report.hpp"
#include "common/text.hpp"
#include "crossdock/placement.hpp"
#include "measure/balance/recorded_loads.hpp"

namespace crossdock::tools {
namespace {

/// A layer's placement, beside the default one.
struct BalancedLayer {
  std::optional<std::string> layer;
  Balanced balanced;
  std::int64_t totalLoad = 0;
  std::int64_t heaviestExpertLoad = 0;
  std::int64_t defaultMaxLoad = 0;
  std::size_t mostExperts = 0;
};

BalancedLayer balanceLayer(const LayerLoads& recorded, int ranks, const BalanceOptions& options) {
  const std::vector<std::int64_t>& loads = recorded.loads;
  const std::vector<std::int64_t> before = Placement::blocks(std::ssize(loads), ranks).loadsOfRanks(loads);
  BalancedLayer result{recorded.layer, balance(loads, ranks, options),
                       std::accumulate(loads.begin(), loads.end(), std::int64_t{0}),
                       *std::max_element(loads.begin(), loads.end()), *std::max_element(before.begin(), before.end())};
  for (int rank = 0; rank < ranks; ++rank) {
    result.mostExperts = std::max(result.mostExperts, result.balanced.placement.expertsOf(rank).size());
  }
  return result;
}

std::optional<int> countFrom(const char* name, const Flag& flag, int least, int most) {
  const auto given = fromFlag(name, flag);
  return given ? std::optional(static_cast<int>(given->integer(least, most))) : std::nullopt;
}

BalanceOptions optionsFrom(const Flag& limit, int experts, int ranks) {
  if (limit && folded(*limit) == "any") return {experts};
  return {countFrom("--max-experts-per-rank", limit, (experts + ranks - 1) / ranks, kMaxExperts)};
}

std::string balanceText(const std::vector<BalancedLayer>& layers, const std::vector<std::string>& notes,
                        const Flag& output) {
  const Placement& first = layers.front().balanced.placement;
  std::vector<std::vector<std::string>> rows{
      {"layer", "top expert", "default", "balanced", "lower bound", "gap", "most experts"}};
  for (const BalancedLayer& layer : layers) {
    const auto overMean = [&](std::int64_t load) {
      return fmt::format("{:.3f}", static_cast<double>(load) * first.ranks() / static_cast<double>(layer.totalLoad));
    };
    const Balanced& balanced = layer.balanced;
    rows.push_back({layer.layer.value_or("all"), overMean(layer.heaviestExpertLoad), overMean(layer.defaultMaxLoad),
                    overMean(balanced.maxLoad), overMean(balanced.lowerBound),
                    balanced.gap() == 0 ? "none" : fmt::format("{:.3f}%", std::max(100 * balanced.gap(), 0.001)),
                    std::to_string(layer.mostExperts)});
  }
  std::string text = fmt::format(
      "{} on {}\n\n{}\nLoads are the busiest rank's, over the mean rank's. No placement can beat the lower bound.\n",
      counted(first.experts(), "expert"), counted(first.ranks(), "rank"), formatTable(rows, Align::kRight));
  for (const std::string& note : notes) text += fmt::format("Note: {}.\n", note);
  return text + (output ? fmt::format("Wrote {}\n", *output) : "Give -o FILE to save the placement.\n");
}

std::string balanceJson(const std::vector<BalancedLayer>& layers, const std::vector<std::string>& notes,
                        const BalanceOptions& options, const Flag& output) {
  Node report = reportHead("balance", ExitCode::kPass);
  report.set("experts", layers.front().balanced.placement.experts());
  report.set("ranks", layers.front().balanced.placement.ranks());
  report.set("max_experts_per_rank", options.maxExpertsPerRank);
  Node& results = report.set("layers", Node::list());
  for (const BalancedLayer& layer : layers) {
    results.add(Node::map({{"layer", layer.layer},
                           {"total_load", layer.totalLoad},
                           {"top_expert_load", layer.heaviestExpertLoad},
                           {"default_max_load", layer.defaultMaxLoad},
                           {"max_load", layer.balanced.maxLoad},
                           {"lower_bound", layer.balanced.lowerBound},
                           {"gap", layer.balanced.gap()},
                           {"most_experts", layer.mostExperts}}));
  }
  report.set("output", output);
  report.set("notes", notes);
  return writeJson(report);
}

}  // namespace

Report runBalance(const BalanceFlags& flags) {
  const std::string path = flags.file.value_or("");
  if (std::error_code ignored; flags.output && std::filesystem::equivalent(path, *flags.output, ignored)) {
    rejectInput(fmt::format("--output {} would replace the recorded loads; name another file", *flags.output));
  }
  std::optional<int> ranks = countFrom("--ranks", flags.ranks, 1, Placement::kMaxRanks);
  const RecordedLoads recorded =
      readRecordedLoads(path, flags.rows, countFrom("--experts", flags.experts, 1, kMaxExperts));
  if (!ranks) ranks = recorded.ranks;
  if (!ranks) rejectInput(fmt::format("{} does not say how many ranks share the experts; give --ranks", path));
  const BalanceOptions options =
      optionsFrom(flags.maxExpertsPerRank, std::ssize(recorded.layers.front().loads), *ranks);

  std::vector<BalancedLayer> layers;
  std::vector<LayerPlacement> placements;
  for (const LayerLoads& loads : recorded.layers) {
    layers.push_back(balanceLayer(loads, *ranks, options));
    placements.push_back({loads.layer, layers.back().balanced.placement});
  }
  if (flags.output) writePlacementFile(*flags.output, placements);
  return {ExitCode::kPass, balanceText(layers, recorded.notes, flags.output),
          balanceJson(layers, recorded.notes, options, flags.output)};
}

}  // namespace crossdock::tools
