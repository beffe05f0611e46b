#include "recipes/layout/fields.hpp"

#include <algorithm>
#include <cctype>

#include "common/determinism/rules.hpp"
#include "common/input/environment.hpp"
#include "common/text.hpp"

namespace crossdock::tools {
namespace {

using enum LayoutField;
using enum FieldRole;
using enum FieldType;

constexpr std::array<FieldInfo, kFieldCount> kFields{{
    {kWorld, "world", "world", kCount, kCluster, "", "cluster.world", ""},
    {kGpusPerNode, "gpus_per_node", "GPUs per node", kCount, kCluster,
     "gpus-per-node nproc-per-node actor-num-gpus-per-node", "cluster.gpus_per_node", "cluster.gpus_per_node"},
    {kTp, "tp", "TP", kCount, kLayout, "tensor-model-parallel-size tp", "model.tensor_model_parallel_size",
     "M.tensor_model_parallel_size"},
    {kPp, "pp", "PP", kCount, kLayout, "pipeline-model-parallel-size pp", "model.pipeline_model_parallel_size",
     "M.pipeline_model_parallel_size"},
    {kVp, "vp", "VP", kCount, kLayout, "num-virtual-stages-per-pipeline-rank virtual-pipeline-model-parallel-size vp",
     "model.virtual_pipeline_model_parallel_size", "M.virtual_pipeline_model_parallel_size"},
    {kCp, "cp", "CP", kCount, kLayout, "context-parallel-size cp", "model.context_parallel_size",
     "M.context_parallel_size"},
    {kEp, "ep", "EP", kCount, kLayout, "expert-model-parallel-size ep", "model.expert_model_parallel_size",
     "M.expert_model_parallel_size"},
    {kEtp, "etp", "ETP", kCount, kLayout, "expert-tensor-parallel-size etp", "model.expert_tensor_parallel_size",
     "M.expert_tensor_parallel_size"},
    {kGbs, "gbs", "GBS", kCount, kLayout, "global-batch-size", "train.global_batch_size",
     "policy.train_global_batch_size"},
    {kMbs, "mbs", "MBS", kCount, kLayout, "micro-batch-size", "train.micro_batch_size",
     "policy.train_micro_batch_size"},
    {kSequenceParallel, "sequence_parallel", "sequence parallelism", kSwitch, kLayout, "sequence-parallel",
     "model.sequence_parallel", "M.sequence_parallel"},
    {kDispatcher, "dispatcher", "dispatcher", kWord, kLayout, "moe-token-dispatcher-type",
     "model.moe_token_dispatcher_type", "M.moe_token_dispatcher_type"},
    {kRanksPerDomain, "ranks_per_domain", "ranks per domain", kOptionalCount, kLayout, "",
     "env_vars.NUM_OF_HYBRID_EP_RANKS_PER_NVLINK_DOMAIN",
     "M.hybridep_num_ranks_per_nvlink_domain M.env_vars.NUM_OF_HYBRID_EP_RANKS_PER_NVLINK_DOMAIN"},
    {kFirstStageLayers, "first_stage_layers", "first stage's layers", kOptionalCount, kLayout,
     "decoder-first-pipeline-num-layers", "model.num_layers_in_first_pipeline_stage",
     "M.num_layers_in_first_pipeline_stage"},
    {kLastStageLayers, "last_stage_layers", "last stage's layers", kOptionalCount, kLayout,
     "decoder-last-pipeline-num-layers", "model.num_layers_in_last_pipeline_stage",
     "M.num_layers_in_last_pipeline_stage"},
    {kPipelineLayout, "pipeline_layout", "pipeline layout", kStages, kLayout, "pipeline-model-parallel-layout",
     "model.pipeline_model_parallel_layout", "M.pipeline_model_parallel_layout"},

    {kSequenceLength, "sequence_length", "sequence length", kCount, kShape, "seq-length",
     "model.seq_length dataset.seq_length dataset.sequence_length", "policy.max_total_sequence_length"},
    {kHidden, "hidden", "hidden size", kCount, kShape, "hidden-size", "model.hidden_size", ""},
    {kExperts, "experts", "experts", kCount, kShape, "num-experts", "model.num_moe_experts", ""},
    {kTopk, "topk", "top-k", kCount, kShape, "moe-router-topk", "model.moe_router_topk", ""},
    {kLayers, "layers", "layers", kCount, kShape, "num-layers", "model.num_layers", ""},
    {kHeads, "heads", "attention heads", kCount, kShape, "num-attention-heads", "model.num_attention_heads", ""},
    {kGroups, "expert_groups", "expert groups", kCount, kShape, "moe-router-num-groups", "model.moe_router_num_groups",
     ""},
    {kChosenGroups, "chosen_groups", "chosen groups", kCount, kShape, "moe-router-group-topk",
     "model.moe_router_group_topk", ""},

    {kDomainSize, "domain_size", "NVLink domain size", kCount, kInput, "", "env_vars.NVLINK_DOMAIN_SIZE",
     "M.env_vars.NVLINK_DOMAIN_SIZE"},
    {kNodes, "nodes", "nodes", kCount, kInput, "nnodes nodes actor-num-nodes", "cluster.num_nodes",
     "cluster.num_nodes"},
    {kBackend, "flex_backend", "flex backend", kWord, kInput, "moe-flex-dispatcher-backend",
     "model.moe_flex_dispatcher_backend", "M.moe_flex_dispatcher_backend"},
    {kEnableDeepEp, "enable_deepep", "DeepEP", kSwitch, kInput, "moe-enable-deepep", "model.moe_enable_deepep",
     "M.moe_enable_deepep"},
    {kUseMnnvl, "use_mnnvl", "multi-node NVLink", kSwitch, kInput, "", "env_vars.USE_MNNVL",
     "M.hybridep_use_mnnvl M.env_vars.USE_MNNVL"},
    {kLayersPerVirtualStage, "layers_per_virtual_stage", "layers per virtual stage", kCount, kInput,
     "num-layers-per-virtual-pipeline-stage", "model.num_layers_per_virtual_pipeline_stage", ""},
    {kEmbeddingIsLayer, "embedding_is_layer", "embedding as a layer", kSwitch, kInput,
     "account-for-embedding-in-pipeline-split", "model.account_for_embedding_in_pipeline_split",
     "M.account_for_embedding_in_pipeline_split"},
    {kLossIsLayer, "loss_is_layer", "loss as a layer", kSwitch, kInput, "account-for-loss-in-pipeline-split",
     "model.account_for_loss_in_pipeline_split", "M.account_for_loss_in_pipeline_split"},
    {kQueryGroups, "query_groups", "query groups", kCount, kInput, "num-query-groups", "model.num_query_groups", ""},
    {kGroupedQueries, "grouped_queries", "grouped-query attention", kSwitch, kInput, "group-query-attention",
     "model.group_query_attention", ""},
    {kPacking, "packing", "sequence packing", kSwitch, kInput, "", "", "policy.sequence_packing.enabled"},
    {kPadding, "padding", "padding", kCount, kInput, "", "", "policy.make_sequence_length_divisible_by"},
    {kSamples, "samples", "samples per prompt", kCount, kInput, "", "", ""},
    {kDynamicBatch, "dynamic_batch", "dynamic batch size", kSwitch, kInput, "", "", ""},
    {kDenseLayers, "dense_layers", "dense layers", kCount, kInput, "", "", ""},
    {kPlacedLayers, "placed_layers", "layers in the pipeline layout", kCount, kInput, "", "", ""},
}};

static_assert(std::ranges::all_of(kFields,
                                  [](const FieldInfo& info) {
                                    return &kFields[static_cast<std::size_t>(info.field)] == &info;
                                  }),
              "the table follows the order of LayoutField");

std::string verlEngine(Dialect dialect) {
  return dialect == Dialect::kVerl ? "actor_rollout_ref.actor.megatron." : "engine.";
}

/// Most of verl's keys are Megatron's own names, in one of two sections.
std::string_view ownVerlPath(LayoutField field, Dialect dialect) {
  struct Paths {
    LayoutField field;
    std::string_view rl, sft;
  };
  constexpr std::array<Paths, 6> kOwn{{
      {kNodes, "trainer.nnodes", "cluster.num_nodes"},
      {kGpusPerNode, "trainer.n_gpus_per_node", "cluster.gpus_per_node"},
      {kGbs, "actor_rollout_ref.actor.ppo_mini_batch_size", "data.train_batch_size"},
      {kMbs, "actor_rollout_ref.actor.ppo_micro_batch_size_per_gpu", "data.micro_batch_size_per_gpu"},
      {kDynamicBatch, "actor_rollout_ref.actor.use_dynamic_bsz", "data.use_dynamic_bsz"},
      {kSamples, "actor_rollout_ref.rollout.n", ""},
  }};
  const auto* own = std::ranges::find(kOwn, field, &Paths::field);
  return own == kOwn.end() ? "" : dialect == Dialect::kVerl ? own->rl : own->sft;
}

std::string wordOf(const Node& node) {
  std::string word = hooks::lowered(trimmed(node.scalar()));
  if (word.empty() || word.find_first_not_of("abcdefghijklmnopqrstuvwxyz0123456789_, ") != std::string::npos) {
    node.rejectWanting("a name");
  }
  return word;
}

}  // namespace

std::string_view nameOf(Dialect dialect) {
  constexpr std::array kNames{"megatron", "megatron-bridge", "nemo-rl", "verl", "verl"};
  return kNames.at(static_cast<std::size_t>(dialect));
}

std::span<const FieldInfo> fields() { return kFields; }
std::span<const FieldInfo> shownFields() { return fields().first(static_cast<std::size_t>(kDomainSize)); }
const FieldInfo& infoOf(LayoutField field) { return kFields.at(static_cast<std::size_t>(field)); }

std::vector<std::string> pathsOf(LayoutField field, Dialect dialect) {
  if (isVerl(dialect) && !ownVerlPath(field, dialect).empty()) return {std::string(ownVerlPath(field, dialect))};
  const FieldInfo& info = infoOf(field);
  std::vector<std::string> paths = splitList(dialect == Dialect::kNemoRl ? info.nemoPaths : info.bridgePaths, ' ');
  for (std::string& path : paths) {
    if (path.starts_with("M.")) path.replace(0, 2, kNemoMegatron);
    if (!isVerl(dialect) || !path.starts_with("model.")) continue;
    const bool isEngines = path.ends_with("_parallel_size") || field == kSequenceParallel;
    path = verlEngine(dialect) + (isEngines ? "" : "override_transformer_config.") + path.substr(path.find('.') + 1);
  }
  return paths;
}

std::vector<std::string> switchPaths(std::string_view option, Dialect dialect) {
  const std::string name(option);
  if (dialect == Dialect::kNemoRl) {
    return {std::string(kNemoMegatron) + name, std::string(kNemoMegatron) + "model_overrides." + name};
  }
  if (isVerl(dialect)) return {verlEngine(dialect) + "override_transformer_config." + name};
  if (name == "tp_comm_overlap") return {"model." + name, "comm_overlap." + name};
  return {"model." + name};
}

std::string variablesPath(Dialect dialect) {
  return std::string(dialect == Dialect::kNemoRl ? kNemoMegatron : "") + "env_vars";
}

std::vector<std::string> determinismOptions() {
  std::vector<std::string> options{"deterministic_mode"};  // It turns the rules on.
  for (const RecipeRule& rule : recipeRules()) {
    options.emplace_back(rule.name);
    if (!rule.follows.empty()) options.emplace_back(rule.follows);
  }
  return options;
}

std::vector<std::string> knownPaths(Dialect dialect) {
  std::vector<std::string> known;
  const auto append = [&](const std::vector<std::string>& more) {
    known.insert(known.end(), more.begin(), more.end());
  };
  for (const FieldInfo& info : kFields) append(pathsOf(info.field, dialect));
  for (const std::string& option : determinismOptions()) append(switchPaths(option, dialect));
  return known;
}

FieldValue FieldValue::count(std::int64_t number, std::string origin, Basis basis) {
  return {number, std::to_string(number), std::move(origin), basis};
}

FieldValue FieldValue::onOff(bool on, std::string origin, Basis basis) {
  return {on ? 1 : 0, on ? "on" : "off", std::move(origin), basis};
}

FieldValue FieldValue::none(std::string origin) { return {0, "none", std::move(origin)}; }

FieldValue FieldValue::read(LayoutField field, const Node& node) {
  constexpr std::int64_t kMaxTokens = 1 << 30;
  const FieldType type = infoOf(field).type;
  if (type == kSwitch) return onOff(node.boolean(), node.place().describe());
  if (type == kWord || type == kStages) return {0, wordOf(node), node.place().describe()};
  const bool large = field == kGbs || field == kSequenceLength;
  return count(node.integer(1, large ? kMaxTokens : kMaxParallelSize), node.place().describe());
}

Node ParallelLayout::node(LayoutField field) const {
  const FieldType type = infoOf(field).type;
  if (!(*this)[field]) return {};
  if (type == kSwitch) return number(field) != 0;
  if (type != kWord && number(field) == 0) return {};
  return type == kWord || type == kStages ? Node(text(field)) : Node(number(field));
}

void ParallelLayout::fill(LayoutField field, FieldValue value) {
  if (!(*this)[field]) (*this)[field] = std::move(value);
}

}  // namespace crossdock::tools
