#include "recipes/layout/resolve.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <numeric>

#include "common/input/spelling.hpp"
#include "common/model/model.hpp"
#include "common/text.hpp"

namespace crossdock::tools {
namespace {

using enum LayoutField;

constexpr int kBoardDomain = 8;
constexpr int kRackDomain = 72;
constexpr int kNemoDomainCap = 64;
constexpr std::array<std::string_view, 4> kDispatchers{"allgather", "alltoall", "alltoall_seq", "flex"};
constexpr std::array<std::string_view, 4> kBackends{"deepep", "deepepv2", "hybridep", "ncclep"};
constexpr std::array<std::string_view, 10> kBoardHardware{"A100", "A800", "H20",  "H100", "H200",
                                                          "H800", "B100", "B200", "B300", "R100"};
constexpr std::array<std::string_view, 3> kRackHardware{"GB200", "GB300", "VR200"};

bool isAmong(std::string_view word, std::span<const std::string_view> names) {
  return std::ranges::any_of(names, [&](std::string_view name) { return folded(name) == folded(word); });
}

void readStages(ParallelLayout& layout, const Node& node) {
  const std::vector<int> stages = layersByStage(node);
  layout[kPipelineLayout] = {std::ssize(stages), fmt::format("{}", fmt::join(stages, ",")), node.place().describe()};
  layout[kPlacedLayers] = FieldValue::count(std::accumulate(stages.begin(), stages.end(), 0), node.place().describe());
}

void requireBackend(const Node& node, std::string_view name) {
  const std::vector<std::string> backends(kBackends.begin(), kBackends.end());
  if (std::ranges::find(backends, name) != backends.end()) return;
  const auto nearest = nearestName(name, backends, 3);
  node.reject(fmt::format("{} is not a flex backend{} The backends are {}", inQuotes(node.text()),
                          nearest ? "; did you mean " + *nearest + "?" : ".", joined(backends, ", ")));
}

void readField(ParallelLayout& layout, const Recipe& recipe, const FieldInfo& info) {
  const Node* unset = nullptr;
  for (const std::string& path : pathsOf(info.field, recipe.dialect)) {
    const Node* node = recipe.valueAt(path);
    if (node == nullptr) {
      if (unset == nullptr) unset = recipe.config.findPath(path);
      continue;
    }
    if (info.type == FieldType::kStages) return readStages(layout, *node);
    if (info.field == kDispatcher && !isAmong(node->text(), kDispatchers)) {
      node->rejectWanting("allgather, alltoall or flex");
    }
    layout[info.field] = FieldValue::read(info.field, *node);
    if (info.field == kBackend) requireBackend(*node, layout.text(kBackend));
    if (info.field == kDispatcher) layout[kDispatcher]->text = folded(node->text());
    return;
  }
  if (unset != nullptr && (info.type == FieldType::kOptionalCount || info.type == FieldType::kStages)) {
    layout[info.field] = FieldValue::none(unset->place().describe());
  }
}

/// Also as null.
bool isWritten(const Recipe& recipe, LayoutField field) {
  return recipe.config.findPath(pathsOf(field, recipe.dialect).front()) != nullptr;
}

Basis basisOfDefault(const Recipe& recipe, LayoutField field) {
  return recipe.isPartial && !isWritten(recipe, field) ? Basis::kAssumed : Basis::kDefault;
}

/// The batch is what one step of the optimizer takes.
void addVerlSizes(ParallelLayout& layout, const Recipe& recipe) {
  const bool isSft = recipe.dialect == Dialect::kVerlSft;
  if (layout[kDynamicBatch] ? layout.number(kDynamicBatch) != 0 : isSft) layout[kMbs].reset();
  if (isSft) return;
  for (const auto& [field, number] : {std::pair{kNodes, 1}, {kGpusPerNode, 8}, {kGbs, 256}, {kSamples, 1}}) {
    if (!recipe.isPartial && !isWritten(recipe, field))
      layout[field] = FieldValue::count(number, "default", Basis::kDefault);
  }
  const std::int64_t prompts = layout.number(kGbs);
  const std::int64_t samples = layout.number(kSamples);
  if (prompts * samples == 0) return layout[kGbs].reset();
  layout[kGbs] = FieldValue::count(prompts * samples, fmt::format("{} x {}, {}", counted(prompts, "prompt"),
                                                                  counted(samples, "sample"), layout[kGbs]->origin));
}

void deriveWorld(ParallelLayout& layout) {
  if (!layout[kNodes] || !layout[kGpusPerNode]) return;
  const std::int64_t world = layout.number(kNodes) * layout.number(kGpusPerNode);
  const std::string origin = fmt::format("{} x {}, {}", counted(layout.number(kNodes), "node"),
                                         counted(layout.number(kGpusPerNode), "GPU"), layout[kNodes]->origin);
  if (world > kMaxParallelSize) rejectInput(fmt::format("{}: that is more than {} ranks", origin, kMaxParallelSize));
  layout[kWorld] = FieldValue::count(world, origin);
}

void addBackend(ParallelLayout& layout, bool isPartial) {
  if (layout.text(kDispatcher) != "flex") return;
  FieldValue& dispatcher = *layout[kDispatcher];
  dispatcher.text += " " + (layout[kBackend] ? layout.text(kBackend) : "deepep");
  if (layout[kBackend]) {
    dispatcher.origin = layout[kBackend]->origin;
  } else if (layout.number(kEnableDeepEp) == 0 && isPartial) {
    dispatcher.basis = Basis::kAssumed;
  }
}

void addModel(ParallelLayout& layout, Recipe& recipe, const Flag& flag) {
  std::optional<Model> model;
  const auto [namePath, changesPath] =
      recipe.dialect == Dialect::kVerl
          ? std::pair{"actor_rollout_ref.model.path", "actor_rollout_ref.model.override_config"}
      : recipe.dialect == Dialect::kVerlSft ? std::pair{"model.path", "model.override_config"}
                                            : std::pair{"policy.model_name", "policy.hf_config_overrides"};
  const Node* changes = recipe.valueAt(changesPath);
  if (flag) {
    model = findModel(*flag);
  } else if (const Node* name = recipe.valueAt(namePath);
             name != nullptr && (changes == nullptr || changes->children().empty())) {
    model = presetNamed(name->text());
  }
  if (!model) return;
  if (isVerl(recipe.dialect) && model->name.starts_with("DeepSeek-V4") && layout.number(kPp) > 1 &&
      !layout[kPipelineLayout]) {
    recipe.notes.emplace_back("Megatron-Bridge shares out DeepSeek-V4's layers itself, so they are not checked");
    model->layers = 0;
  }
  const int groups = model->rule.groups > 1 ? model->rule.groups : 0;
  for (const auto& [field, number] : {std::pair{kHidden, model->hidden},
                                      {kExperts, model->experts},
                                      {kTopk, model->topk},
                                      {kLayers, model->layers},
                                      {kHeads, model->heads},
                                      {kDenseLayers, model->denseLayers},
                                      {kGroups, groups},
                                      {kChosenGroups, groups > 0 ? model->rule.chosenGroups : 0}}) {
    if (number == 0) continue;
    layout.fill(field, FieldValue::count(number, model->name));
    if (layout.number(field) == number) continue;
    recipe.notes.push_back(fmt::format("the recipe's {} ({}) is used, and not the {} of {}", infoOf(field).label,
                                       layout.number(field), number, model->name));
  }
}

/// The pattern is the distance between layers with experts, or a list such as [0]*3+[1]*58.
void addDenseLayers(ParallelLayout& layout, Recipe& recipe) {
  const Node* pattern = recipe.valueAt(kLayerPatternPath);
  const std::int64_t layers = layout.number(kLayers);
  if (pattern == nullptr || layers == 0) return;
  std::string text = pattern->text();
  std::erase_if(text, [](char c) { return std::string_view(" ()'\"\\").find(c) != std::string_view::npos; });
  std::int64_t dense = 0;
  std::int64_t sparse = 0;
  for (const std::string& term : splitList(text, '+')) {
    const std::string list = term.substr(0, term.find("]*"));
    const std::int64_t times = list == term ? 1 : parseInteger(term.substr(list.size() + 2)).value_or(0);
    if (!list.starts_with('[') || times < 0 || times > layers) continue;
    dense += times * std::ranges::count(list, '0');
    sparse += times * std::ranges::count(list, '1');
  }
  if (const std::int64_t step = parseInteger(text).value_or(0); step > 0) {
    sparse = (layers - 1) / step + 1;
    dense = layers - sparse;
  }
  if (dense + sparse != layers) {
    recipe.notes.push_back(pattern->place().describe() +
                           ": --moe-layer-freq is not read, so the traffic may count dense layers");
  } else if (dense > 0) {
    layout[kDenseLayers] = FieldValue::count(dense, pattern->place().describe());
  }
}

void addVirtualStages(ParallelLayout& layout) {
  const std::int64_t pp = layout.number(kPp);
  const std::int64_t each = layout.number(kLayersPerVirtualStage);
  const std::int64_t layers = layout.number(kLayers) + layout.number(kEmbeddingIsLayer) + layout.number(kLossIsLayer);
  if (const std::int64_t stages = layout.number(kPipelineLayout); stages > 0 && stages % pp == 0) {
    layout.fill(kVp, FieldValue::count(stages / pp, "the pipeline layout's stages / PP", Basis::kDerived));
  } else if (each > 0 && layout[kLayers] && layers % (pp * each) == 0) {
    layout.fill(kVp,
                FieldValue::count(layers / pp / each, "layers / (PP x layers per virtual stage)", Basis::kDerived));
  }
}

void addDefaults(ParallelLayout& layout, const Recipe& recipe) {
  const auto fill = [&](LayoutField field, FieldValue value) {
    value.basis = basisOfDefault(recipe, field);
    value.origin = value.basis == Basis::kAssumed ? "assumed" : "default";
    layout.fill(field, std::move(value));
  };
  for (const LayoutField field : {kTp, kPp, kCp, kEp}) fill(field, FieldValue::count(1, ""));
  addVirtualStages(layout);
  if (!layout[kLayersPerVirtualStage]) fill(kVp, FieldValue::count(1, ""));
  // verl turns it off where it would do nothing.
  if (isVerl(recipe.dialect) && layout.number(kTp) == 1) layout[kSequenceParallel].reset();
  fill(kSequenceParallel, FieldValue::onOff(isVerl(recipe.dialect) && layout.number(kTp) > 1, ""));
  fill(kDispatcher, {0, isVerl(recipe.dialect) ? "alltoall" : "allgather"});
  const bool certain = basisOfDefault(recipe, kEtp) == Basis::kDefault && layout.isCertain(kTp);
  layout.fill(kEtp, FieldValue::count(layout.number(kTp), certain ? "follows TP" : "assumed to follow TP",
                                      certain ? Basis::kDerived : Basis::kAssumed));
  if (recipe.dialect == Dialect::kMegatronFlags && layout[kExperts]) fill(kTopk, FieldValue::count(2, ""));
}

void addDomain(ParallelLayout& layout, const Recipe& recipe, const Flag& hardware) {
  if (isLaunchLine(recipe.dialect)) {
    // Megatron has no flags for these, and takes them from the shell that launches it.
    for (const LayoutField field : {kRanksPerDomain, kDomainSize, kUseMnnvl}) {
      const std::string path = pathsOf(field, recipe.dialect).front();
      const std::string name = path.substr(path.find('.') + 1);
      if (const auto given = recipe.config.findPath(path) != nullptr ? std::nullopt : fromVariable(name)) {
        layout[field] = FieldValue::read(field, {Node::Kind::kString, given->text, Place::of(name)});
      }
    }
  }
  const bool hybrid = layout.text(kDispatcher) == kHybridEp;
  if (hardware) {
    if (!isHardwareName(*hardware)) {
      rejectInput(fmt::format("--hardware is {}; give a GPU such as H100, B200 or GB300", inQuotes(*hardware)));
    }
    const bool rack = isAmong(*hardware, kRackHardware);
    layout[kDomainSize] = FieldValue::count(rack ? kRackDomain : kBoardDomain, "--hardware");
    layout.fill(kGpusPerNode, FieldValue::count(rack ? 4 : kBoardDomain, "--hardware"));
    layout.domainCap = rack ? kMaxParallelSize : kBoardDomain;
  }
  if (hybrid && recipe.dialect == Dialect::kNemoRl) {
    layout.domainCap = kNemoDomainCap;
    layout.fill(kUseMnnvl, FieldValue::onOff(layout.number(kEp) > 4, "NeMo-RL's default", Basis::kDefault));
  }
  if (layout[kUseMnnvl]) {
    const int size = layout.number(kUseMnnvl) != 0 ? kRackDomain : kBoardDomain;
    layout.fill(kDomainSize, FieldValue::count(size, "multi-node NVLink is " + layout.text(kUseMnnvl)));
  }
  if (hybrid && layout.domainCap > 0 && layout.number(kRanksPerDomain) == 0) {
    const std::string origin = layout.domainCap > kRackDomain ? "EP" : fmt::format("min(EP, {})", layout.domainCap);
    layout[kRanksPerDomain] =
        FieldValue::count(std::min(layout.number(kEp), layout.domainCap), origin, Basis::kDerived);
  }
}

}  // namespace

bool isHardwareName(std::string_view word) { return isAmong(word, kBoardHardware) || isAmong(word, kRackHardware); }

ParallelLayout statedLayout(const Recipe& recipe) {
  ParallelLayout layout;
  for (const FieldInfo& info : fields()) readField(layout, recipe, info);
  if (recipe.dialect == Dialect::kNemoRl) leaveOutOtherModels(layout, recipe);
  if (isVerl(recipe.dialect)) addVerlSizes(layout, recipe);
  if (recipe.dialect == Dialect::kMegatronFlags) {
    if (layout.number(kGroupedQueries) == 0) layout[kQueryGroups].reset();
    for (const LayoutField field : {kVp, kLayersPerVirtualStage, kPipelineLayout}) {
      layout.waysToInterleave += layout.number(field) > 0 ? 1 : 0;
    }
  }
  deriveWorld(layout);
  addBackend(layout, recipe.isPartial);
  return layout;
}

ParallelLayout resolveLayout(Recipe& recipe, const RecipeFlags& flags, const Flag& hardware) {
  if (const Node* enabled = recipe.valueAt("policy.megatron_cfg.enabled"); enabled != nullptr && !enabled->boolean()) {
    enabled->reject(
        "this recipe does not train with Megatron, so it has no Megatron layout; to check the one that it would have, "
        "add policy.megatron_cfg.enabled=true");
  }
  ParallelLayout layout = statedLayout(recipe);
  if (const auto perNode = fromFlag("--gpus-per-node", flags.gpusPerNode)) {
    layout[kGpusPerNode] = FieldValue::count(perNode->integer(1, kMaxParallelSize), perNode->origin);
    deriveWorld(layout);
  }
  if (const auto world = fromFlag("--world", flags.world)) {
    layout[kWorld] = FieldValue::count(world->integer(1, kMaxParallelSize), world->origin);
  }
  addModel(layout, recipe, flags.model);
  addDenseLayers(layout, recipe);
  addDefaults(layout, recipe);
  addDomain(layout, recipe, hardware);

  if (isVerl(recipe.dialect) && !isWritten(recipe, kEtp) && layout.number(kTp) > 1) {
    recipe.notes.emplace_back("ETP follows TP, except in verl 0.6.0, where its default is 1");
  }
  if (layout[kBackend] && layout.text(kBackend) != "deepep" && !layout.text(kDispatcher).starts_with("flex")) {
    recipe.notes.push_back(
        fmt::format("the backend that the recipe names has no effect: it needs the flex dispatcher, "
                    "and the dispatcher is {}",
                    layout.text(kDispatcher)));
  }
  return layout;
}

}  // namespace crossdock::tools
