#include "common/model/placement_file.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <vector>

#include "common/document/atomic_file.hpp"
#include "common/document/document.hpp"
#include "common/model/labels.hpp"
#include "common/text.hpp"

namespace crossdock::tools {
namespace {

constexpr int kPlacementVersion = 1;
static_assert(kMaxExpertsOfLayers + 4 * kMaxLayers < kMaxDocumentNodes, "the largest file can be read");

/// What reader and writer both require.
void checkLayers(const Place& file, std::span<const LayerPlacement> layers) {
  if (layers.empty() || layers.size() > kMaxLayers) {
    file.reject(fmt::format("there are {} placements; give from 1 to {}", layers.size(), kMaxLayers));
  }
  const Placement& first = layers.front().placement;
  if (first.experts() * std::ssize(layers) > kMaxExpertsOfLayers) {
    file.reject(fmt::format("{} of {} experts pass the limit of {} experts in a file; split it",
                            counted(std::ssize(layers), "layer"), first.experts(), kMaxExpertsOfLayers));
  }
  std::vector<std::string> seen;
  for (const auto& [layer, placement] : layers) {
    if (!layer && layers.size() > 1) file.reject("one of several placements has no layer; give each its layer");
    const std::string label = labelOf(layer.value_or(""));
    if (std::find(seen.begin(), seen.end(), label) != seen.end()) {
      file.reject(fmt::format("layer {} has two placements; keep one", inQuotes(label)));
    }
    if (placement.experts() != first.experts() || placement.ranks() != first.ranks()) {
      file.reject(fmt::format("layer {} has {} experts on {} ranks, but the first has {} on {}; use a file for each",
                              inQuotes(label), placement.experts(), placement.ranks(), first.experts(), first.ranks()));
    }
    seen.push_back(label);
  }
}

LayerPlacement layerFrom(const Node& entry, std::int64_t experts, int ranks) {
  const Node& table = entry.require("rank_of_expert");
  if (std::ssize(table.items()) != experts) {
    table.reject(fmt::format(R"("rank_of_expert" has {}, but "experts" is {}; give a rank for every expert)",
                             counted(std::ssize(table.items()), "value"), experts));
  }
  std::vector<int> rankOf;
  for (const Node& rank : table.items()) rankOf.push_back(static_cast<int>(rank.integer(0, ranks - 1)));
  LayerPlacement result{std::nullopt, Placement(std::move(rankOf), ranks)};
  if (const Node* layer = entry.find("layer"); layer != nullptr && !layer->isNull()) {
    result.layer = labelOf(layer->scalar());
  }
  return result;
}

std::vector<LayerPlacement> layersFrom(const Node& root) {
  if (root.find("placements") == nullptr) {
    root.reject(R"(this is no placement file, since it has no "placements"; make one with `crossdock balance -o`)");
  }
  if (const Node& version = root.require("format_version");
      labelOf(version.scalar()) != std::to_string(kPlacementVersion)) {
    version.reject(fmt::format("format_version is {}, but this Crossdock reads {}; upgrade it, or make the file again",
                               inQuotes(version.text()), kPlacementVersion));
  }
  const std::int64_t experts = root.require("experts").integer(1, kMaxExpertsOfLayers);
  const auto ranks = static_cast<int>(root.require("ranks").integer(1, Placement::kMaxRanks));
  std::vector<LayerPlacement> layers;
  for (const Node& entry : root.require("placements").items()) {
    if (layers.size() == kMaxLayers) entry.reject(fmt::format("there are more than {} placements", kMaxLayers));
    layers.push_back(layerFrom(entry, experts, ranks));
  }
  checkLayers(root.place(), layers);
  return layers;
}

Node nodeOf(const LayerPlacement& entry) {
  Node layer;
  if (entry.layer) {
    const std::string label = labelOf(*entry.layer);
    layer = Node(parseInteger(label) ? Node::Kind::kNumber : Node::Kind::kString, label);
  }
  std::vector<int> rankOf(entry.placement.experts());
  for (int expert = 0; expert < std::ssize(rankOf); ++expert) rankOf[expert] = entry.placement.rankOf(expert);
  return Node::map({{"layer", layer}, {"rank_of_expert", rankOf}});
}

}  // namespace

LayerPlacement readPlacementFile(const std::string& path, const std::optional<std::string>& layer) {
  const std::vector<LayerPlacement> layers = layersFrom(readJson(path));
  if (layers.size() == 1 && !(layer && layers.front().layer)) return layers.front();
  std::vector<std::string> labels;
  for (const LayerPlacement& entry : layers) {
    if (layer && entry.layer == labelOf(*layer)) return entry;
    labels.push_back(entry.layer.value_or(""));
  }
  rejectInput(fmt::format("{} has {}; give one of these as the layer: {}", path,
                          layer ? "no layer " + inQuotes(*layer) : "a placement for each of several layers",
                          listLabels(labels)));
}

void writePlacementFile(const std::string& path, std::span<const LayerPlacement> layers) {
  checkLayers(Place::of(path), layers);
  Node placements = Node::list();
  for (const LayerPlacement& entry : layers) placements.add(nodeOf(entry));
  const Placement& first = layers.front().placement;
  writeFileAtomically(path, writeJson(Node::map({{"format_version", kPlacementVersion},
                                                 {"experts", first.experts()},
                                                 {"ranks", first.ranks()},
                                                 {"placements", placements}})));
}

}  // namespace crossdock::tools
