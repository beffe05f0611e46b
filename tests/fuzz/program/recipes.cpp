// Recipes, cards and profiles: each part alone, and then through its command.

#include <algorithm>

#include "common/document/document.hpp"
#include "common/input/text_file.hpp"
#include "common/text.hpp"
#include "fuzz/target.hpp"
#include "inspect/environment/formats.hpp"
#include "inspect/environment/references.hpp"
#include "recipes/card/card.hpp"
#include "recipes/layout/layout.hpp"
#include "recipes/layout/megatron_flags.hpp"
#include "recipes/layout/overrides.hpp"
#include "recipes/layout/recipe.hpp"
#include "recipes/layout/resolve.hpp"
#include "recipes/shell/script.hpp"

namespace crossdock::fuzz {
namespace {

using namespace tools;

constexpr const char* kBridgeRecipe = R"(cluster: {num_nodes: 2, gpus_per_node: 8}
model:
  tensor_model_parallel_size: 2
  pipeline_model_parallel_size: 2
  expert_model_parallel_size: 4
  expert_tensor_parallel_size: 1
  sequence_parallel: true
  num_layers: 4
  hidden_size: 64
  seq_length: 128
  num_moe_experts: 16
  moe_router_topk: 2
  moe_token_dispatcher_type: flex
  moe_flex_dispatcher_backend: hybridep
train: {global_batch_size: 32, micro_batch_size: 1}
env_vars: {NCCL_ALGO: Ring, NVLINK_DOMAIN_SIZE: 8}
)";
constexpr const char* kRlRecipe = R"(defaults: [parent.yaml]
policy:
  model_name: Qwen/Qwen3-30B-A3B
  train_global_batch_size: ${mul:${cluster.num_nodes}, 32}
  megatron_cfg: {enabled: true, expert_model_parallel_size: 8, pipeline_model_parallel_size: 2}
)";
constexpr const char* kLaunchScript = R"(#!/bin/bash
export NCCL_ALGO=Ring EP=4
ARGS=(--num-experts 16 --moe-router-topk=2 "--num-layers" '4')
echo "starting $EP"; unset CUDA_LAUNCH_BLOCKING
torchrun --nnodes 2 --nproc-per-node 8 train.py "${ARGS[@]}" --expert-model-parallel-size ${EP:-1} \
  --pipeline-model-parallel-size 2 --pipeline-model-parallel-layout "Et*2|(t)*2,L" --global-batch-size 32 2>&1 | tee log
)";
constexpr const char* kProse =
    "On 1,024 H100 GPUs (128 nodes x 8 GPUs), TP1/PP4/EP64, CP=2, GBS/MBS 2048/1, SP off, sequence length 4096, "
    "HybridEP.";
constexpr const char* kOwnCard = R"(format: crossdock-card
format_version: 1
date: "2026-01-02"
hardware: H100
layout: {world: 16, tp: 2, ep: 4, dispatcher: flex hybridep, ranks_per_domain: null, pipeline_layout: null}
shape: {hidden: 64, experts: null}
environment: {NCCL_ALGO: Ring}
verification: {verdict: PASS}
)";
constexpr const char* kBridgeCard = R"(model: {hf_id: example/moe}
items:
  sft:
    H100:
      status: verified
      enabled_features: {context_parallel_size: 2, moe_dispatcher: deepep}
      command: ./train.sh --nodes 2 --gpus-per-node 8 model.expert_model_parallel_size=8
      last_verified: 2026-03-02
      expected_result: Twenty steps at TP2/PP2.
)";
constexpr const char* kRunReport =
    R"({"format_version": 1, "command": "probe", "verdict": "PASS", "ranks": 4, "nodes": 2,
"hidden": 64, "shape": {"experts": 16}, "settings": {"topk": {"value": "2"}}, "provider": "efa", "version": "0.1.0",
"fabric": {"loopback": false, "bytes_sent": 100}, "checks": {"wrong_bits": 0}})";
constexpr const char* kProfile = R"(format_version: 1
extends: roce
description: Our site
env: {SITE: /s, NCCL_IB_TIMEOUT: 020, NCCL_IB_RETRY_CNT: null}
derived: {SECOND: "${FIRST}/b", FIRST: "${SITE}/a$$"}
prepend: {LD_LIBRARY_PATH: ["${SITE}/lib", /opt/lib]}
discover: {TOOL: [/no/tool, /opt/tool], DEVICES: roce-devices}
floors: {nccl: 2.30}
required_paths: [/dev/gdrdrv]
)";

Node yamlOf(std::string_view text) { return parseYaml(text, Place::of("a.yaml")); }

/// Writes a YAML file, unless it would have the reader open one outside the scratch folder.
std::string confinedYaml(std::string_view input) {
  std::string path = scratchFile("input.yaml", input);
  const Node root = readYaml(path);
  for (const Node& entry : root.children()) {
    if (folded(entry.key()) != "defaults" && folded(entry.key()) != "extends") continue;
    for (const Node& name : entry.isList() ? entry.children() : std::vector{entry}) {
      refuseUnless(name.text().find('/') == std::string::npos);
    }
  }
  return path;
}

void checkReport(const Report& report) {
  mustAccept([&] { return parseJson(report.json, Place::of("the report")); });
}

void splitWords(std::string_view input) {
  const Place place = Place::of("a.sh", 1);
  const Script quoted = mustAccept([&] { return readScript("run - " + shellQuoted(input), place, false); });
  check(quoted.invocations.size() == 1 && quoted.invocations[0].words.size() == 3 &&
            quoted.invocations[0].words[2].text() == input,
        "quoted text is one word, unchanged");
  static_cast<void>(readScript(input, place, false));
}

void readFlags(std::string_view input) {
  std::vector<Node> words;
  for (const std::string& word : piecesOf(input, ' '))
    words.emplace_back(Node::Kind::kString, word, Place::of("flags"));
  refuseUnless(readLaunchLine({words}).config.find("model") != nullptr);
}

void applyOverrides(std::string_view input) {
  static const Node recipe = yamlOf(kBridgeRecipe);
  Node config = recipe;
  for (const std::string& word : piecesOf(input, '\n')) applyOverride(config, word, Dialect::kBridge);
}

void countStages(std::string_view input) {
  const std::vector<int> layers = layersByStage(input.starts_with('[') ? yamlOf(input) : Node(input));
  check(!layers.empty() && layers.size() <= kMaxPipelineLayoutLength + 1, "there are stages, but not too many");
}

void layOutRecipe(std::string_view input) {
  static const std::string parent = scratchFile("parent.yaml", "cluster: {num_nodes: 2, gpus_per_node: 8}\n");
  checkReport(reportLayout({.recipe = {.file = confinedYaml(input)}, .deterministic = true}));
}

void layOutScript(std::string_view input) {
  // The first line keeps it from passing for YAML.
  const std::string text = "true --\n" + std::string(input);
  checkReport(reportLayout({.recipe = {.file = scratchFile("launch.sh", text)}, .hardware = "H100"}));
}

void readProse(std::string_view input) {
  ParallelLayout layout;
  std::vector<std::string> notes;
  static_cast<void>(mayIdentifySite(input));
  addFromProse(layout, Node(input), notes);
  for (const FieldInfo& info : fields()) check(layout.number(info.field) >= 0, "no size is negative");
  refuseUnless(layout.number(LayoutField::kEp) > 0);
}

RecipeFlags soundRecipe() {
  static const std::string path = scratchFile("sound.yaml", kBridgeRecipe);
  return {.file = path};
}

void checkAgainstCard(std::string_view input) {
  checkReport(checkCard({.card = scratchFile("card.yaml", input), .recipe = soundRecipe()}));
}

void recordFromReport(std::string_view input) {
  const std::string card = scratchFile("recorded.yaml", "");
  const Report report = recordCard({soundRecipe(), scratchFile("report.json", input), card});
  checkReport(report);
  refuseUnless(report.exit == ExitCode::kPass);
  check(mustAccept([&] { return checkCard({.card = card, .recipe = soundRecipe()}); }).exit == ExitCode::kPass,
        "a recipe matches the card that was just recorded for it");
}

void applyProfile(std::string_view input) {
  const Resolved resolved =
      resolveEnvironment({}, {.profile = loadProfile(confinedYaml(input)), .root = scratchFolder()});
  static_cast<void>(toShell(resolved));
  mustAccept([&] { return yamlOf(toKubernetes(resolved)); });
}

void expandText(std::string_view input) {
  const Environment environment{{"A", {"one", "user"}}};
  check(expandReferences(withoutReferences(input), environment).text == input, "escaped text expands to itself");
  static_cast<void>(referencesIn(input));
  refuseUnless(expandReferences(input, environment).missing.empty());
}

}  // namespace

Targets recipeTargets() {
  return {{"shell_words",
           3000,
           splitWords,
           {kLaunchScript, "A=1 B+=\"$A\\\"\" $'a\\n' $(date) `x` $((1+2)) <<E\nbody\nE\n# note",
            "f() { local a=$1; shift; for ((i=0; i<2; i++)); do L+=(\"${a%.*}\" \"$@\"); done; }\n"
            "if [[ -f x || $U == a* ]]; then f a.b; fi; case ${L[0]:-} in a) eval \"x --${L[@]:1}\";; esac"}},
          {"megatron_flags",
           1000,
           readFlags,
           {"NCCL_ALGO=Ring torchrun --nproc_per_node=8 --ep 4 --sequence-parallel --moe-token-dispatcher-type flex "
            "model.a=1",
            "srun -N 2 --tensor-model-parallel-size=2 --deterministic-mode --num-layers 4 --lr 1e-4"}},
          {"overrides",
           1000,
           applyOverrides,
           {"model.num_layers=8\n+a.b=[1,{c: 'd'}]\n++train.x=\"1\"\n~model.hidden_size", "env_vars.NCCL_DEBUG=WARN"}},
          {"interpolation",
           1500,
           [](std::string_view input) { static_cast<void>(interpolated(yamlOf(input))); },
           {"a: {b: 4, c: '${.b}', l: [1, 2]}\nd: x${a.c}y\ne: ${mul:${a.b}, ${add:1, ${div:8, 2}}}\nf: ${a}\n",
            "a: 3\nb: ${max:${a}, 2.5}\nc: ${oc.env:UNSET_FOR_FUZZING,7}\nd: ${now:%Y}\ne: \\${a}\n"}},
          {"pipeline", 2000, countStages, {"Et*3|(tt|)*2,mL", "[[embedding, decoder], [decoder, loss]]"}},
          {"recipe", 200, layOutRecipe, {kBridgeRecipe, kRlRecipe}},
          {"launch_script", 200, layOutScript, {kLaunchScript}},
          {"prose", 2000, readProse, {kProse}},
          {"card", 200, checkAgainstCard, {kOwnCard, kBridgeCard}},
          {"run_report", 200, recordFromReport, {kRunReport}},
          {"profile", 300, applyProfile, {kProfile}},
          {"references", 5000, expandText, {"${A}/$$/$B${", "a${A}${A}"}}};
}

}  // namespace crossdock::fuzz
