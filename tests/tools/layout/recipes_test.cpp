#include <filesystem>

#include "common/document/document.hpp"
#include "recipes/layout/layout.hpp"
#include "recipes/layout/recipe.hpp"
#include "recipes/layout/resolve.hpp"
#include "support.hpp"

namespace crossdock::tools {
namespace {

const std::string kNemoBase = R"(cluster: {num_nodes: 1, gpus_per_node: 8}
grpo: {prompts: 32, answers: 16}
policy:
  model_name: Qwen/Qwen3-30B-A3B
  train_global_batch_size: ${mul:${grpo.prompts}, ${grpo.answers}}
  train_micro_batch_size: 1
  max_total_sequence_length: 4096
  dtensor_cfg: {tensor_parallel_size: 7, context_parallel_size: 7}
  generation:
    vllm_cfg: {tensor_parallel_size: 5, expert_parallel_size: 5}
    colocated: {enabled: true, resources: {num_nodes: null, gpus_per_node: null}}
  megatron_cfg:
    enabled: true
    tensor_model_parallel_size: 1
    expert_tensor_parallel_size: 1
    expert_model_parallel_size: 8
    pipeline_model_parallel_size: 1
    context_parallel_size: 1
    sequence_parallel: false
    moe_token_dispatcher_type: alltoall
    env_vars: null
)";

const std::string kBridge = R"(_target_: megatron.bridge.training.config.ConfigContainer
comm_overlap: {tp_comm_overlap: false}
env_vars:
  NUM_OF_HYBRID_EP_RANKS_PER_NVLINK_DOMAIN: 16
  NVLINK_DOMAIN_SIZE: 72
model:
  _target_: megatron.bridge.models.GPTModelProvider
  tensor_model_parallel_size: 2
  pipeline_model_parallel_size: 2
  virtual_pipeline_model_parallel_size: null
  pipeline_model_parallel_layout: [[embedding, decoder], [decoder], [decoder], [decoder, loss]]
  context_parallel_size: 1
  expert_model_parallel_size: 8
  expert_tensor_parallel_size: null
  sequence_parallel: true
  num_layers: 4
  num_moe_experts: 64
  moe_token_dispatcher_type: flex
  moe_flex_dispatcher_backend: hybridep
tokenizer: {template: "${not.a.reference"}
train: {global_batch_size: 256, micro_batch_size: 2}
)";

const std::string kScript = R"(#!/bin/bash
#SBATCH --nodes=99
export NCCL_DEBUG=WARN
EP=${EP:-8}
MOE_ARGS=(
  --num-experts 64 --expert-model-parallel-size $EP
  # --context-parallel-size 4
  --moe-token-dispatcher-type flex --moe-enable-deepep
)
BATCH="--global-batch-size 256 \
       --micro-batch-size 2"
torchrun --nnodes 4 --nproc_per_node=8 pretrain_gpt.py "${MOE_ARGS[@]}" $BATCH \
  --tensor_model_parallel_size=2 --sequence-parallel --lr 1e-4 --data-path 'a b'
)";

TEST(Layout, NemoRlRecipesInheritAndThenInterpolate) {
  const TempFolder folder;
  folder.write("base.yaml", kNemoBase);
  folder.write("a/big.yaml", "defaults: ../base.yaml\ncluster: {num_nodes: 4}\ngrpo: {prompts: 2}\n");
  folder.write("a/flex.yaml", "policy: {megatron_cfg: {moe_token_dispatcher_type: flex}}\ngrpo: {prompts: 64}\n");
  const std::string child = folder.write("a/b/child.yaml", R"(defaults: [../big.yaml, ../flex.yaml]
policy:
  megatron_cfg:
    expert_model_parallel_size: ${div:${mul:${cluster.num_nodes},${cluster.gpus_per_node}},${.pipeline_model_parallel_size}}
    pipeline_model_parallel_size: 2
    moe_flex_dispatcher_backend: hybridep
)");
  Ended ended = run("layout --json " + child);
  EXPECT_EQ(ended.exit, 0) << ended.err;
  EXPECT_EQ(valuesOf(ended, kSizes), "32 1 2 1 16 1 1024 1 flex hybridep");
  EXPECT_EQ(valuesOf(ended, {"dp", "expert_dp", "ranks_per_domain", "experts", "experts_per_rank"}), "16 1 16 128 8");
  EXPECT_EQ(ended.at("/origins/tp"), folder.path() + "/base.yaml, line 14");

  ended = run("layout --json " + child + " cluster.num_nodes=32 grpo.answers=32");
  EXPECT_EQ(valuesOf(ended, {"world", "ep", "gbs", "ranks_per_domain"}), "256 128 2048 64");

  const std::string replaced = folder.write(
      "replaced.yaml", "defaults: base.yaml\npolicy: {megatron_cfg: {_override_: true, context_parallel_size: 2}}");
  EXPECT_EQ(valuesOf(run("layout --json " + replaced), kSizes), "8 1 1 2 1 1 512 1 allgather");
}

TEST(Layout, GenerationOnItsOwnNodesLeavesFewerForTraining) {
  const std::string apart = "cluster.num_nodes=6 policy.generation.colocated.enabled=false";
  EXPECT_EQ(layoutOf(kNemoBase, apart + " policy.generation.colocated.resources.num_nodes=2").at("/world"), "32");
  expectBadInput(layoutOf(kNemoBase, apart), "resources.num_nodes must be set");
}

TEST(Layout, SoDoTeachersAndARewardModel) {
  const std::string others = kNemoBase + R"(data: {train: [{env_name: math}]}
env: {reward_model: {resources: {num_nodes: 3, gpus_per_node: 2}}}
on_policy_distillation:
  enabled: false
  teacher_model_by_agent_name: {a: one, b: two, c: one}
  non_colocated_teachers: {enabled: true, default_teacher_cfg: {num_nodes: 1}, teacher_overrides: {b: {num_nodes: 2}}}
)";
  const std::string teach = " on_policy_distillation.enabled=true";
  const std::string reward = " +data.env_name=reward_model";
  for (const auto& [more, world] :
       Cases{{"", "80"},
             {teach, "56"},
             {teach + " +on_policy_distillation.deduplicate_shared_teacher_checkpoints=false", "48"},
             {teach + reward, "32"},
             {reward + " cluster.num_nodes=1", "6"}}) {
    EXPECT_EQ(layoutOf(others, "cluster.num_nodes=10" + more).at("/world"), world) << more;
  }
  expectBadInput(layoutOf(others, "cluster.num_nodes=3" + teach), "none of the 2 is left for training");
}

TEST(Layout, NemoRlPacksForCpAndPadsForItsSplits) {
  const std::string recipe =
      kNemoBase + "  sequence_packing: {enabled: true}\n  make_sequence_length_divisible_by: 4\n";
  const std::string cp = " policy.megatron_cfg.context_parallel_size=2";
  const std::string tp = " policy.megatron_cfg.tensor_model_parallel_size=2 policy.megatron_cfg.sequence_parallel=true";
  EXPECT_EQ(layoutOf(recipe, cp).exit, 0);
  EXPECT_EQ(layoutOf(recipe, tp).exit, 0);
  EXPECT_EQ(layoutOf(recipe, cp + tp).at("/problems/0/rule"), "padding");
  EXPECT_EQ(layoutOf(recipe, cp + " policy.sequence_packing.enabled=false").at("/problems/0/rule"), "packing");
}

TEST(Layout, ReadsAYamlFileOfFlags) {
  const Ended ended = layoutOf(R"(ENV_VARS: {NUM_OF_HYBRID_EP_RANKS_PER_NVLINK_DOMAIN: 2}
MODEL_ARGS:
  --num-experts: 8
  --expert-model-parallel-size: 4
  --sequence-parallel: true
  --moe-enable-deepep: false
  --data-path: ${DATA_PATH}/text
  --pipeline-model-parallel-size: 2
  --pipeline-model-parallel-layout: Et\\|\\(tt\\|\\)*2tL
)");
  EXPECT_EQ(valuesOf(ended, {"exit_code", "experts", "ep", "sequence_parallel", "pipeline_layout", "ranks_per_domain"}),
            "0 8 4 true 1,2,2,1 2");
}

TEST(Layout, ReadsWhatMegatronBridgeSaves) {
  const Ended ended = layoutOf(kBridge, "--world 64");
  EXPECT_EQ(ended.exit, 0) << ended.out;
  EXPECT_EQ(valuesOf(ended, kSizes), "64 2 2 1 8 2 256 2 flex hybridep");
  EXPECT_EQ(valuesOf(ended, {"dp", "expert_dp", "vp", "ranks_per_domain", "assumed"}), "16 2 2 16 []");
  EXPECT_EQ(layoutOf(kBridge, "--world 64 --hardware H100").at("/problems/0/rule"), "domain_size");
}

TEST(Layout, AnUnknownWorldOnlySkipsTheRulesThatNeedIt) {
  Ended ended = layoutOf(kBridge);
  EXPECT_EQ(ended.exit, 0);
  EXPECT_EQ(valuesOf(ended, {"world", "dp", "skipped/0/rule", "skipped/0/message"}),
            "null null dense_grid needs world");
  ended = layoutOf(kBridge, "model.num_moe_experts=60");
  EXPECT_EQ(valuesOf(ended, {"exit_code", "problems/0/rule"}), "1 experts");
}

TEST(Layout, SaysWhatItAssumesOfAPartialConfig) {
  const Ended ended = layoutOf("model:\n  expert_model_parallel_size: 4\n  context_paralel_size: 2\n");
  EXPECT_TRUE(contains(ended.at("/assumed"), R"("tp","pp","vp","cp","etp")"));
  EXPECT_TRUE(contains(ended.at("/notes/0"), "line 3: \"context_paralel_size\" is not read; did you mean"));
}

TEST(Layout, ReadsFlagsAsPeoplePasteThem) {
  for (const std::vector<std::string>& flags : std::vector<std::vector<std::string>>{
           {"--tensor-model-parallel-size", "2", "--expert-model-parallel-size", "8"},
           {"--tensor_model_parallel_size=2", "--bf16", "--expert-model-parallel-size=4",
            "--expert_model_parallel_size", "8"},
           {"python", "train.py", "--lr", "-1", "--tensor-model-parallel-size 2 \\\n --expert-model-parallel-size 8"},
           {"\u2013tensor-model-parallel-size\u00a02", "\u2014expert-model-parallel-size", "8"},
           {"--tp", "2", "model.expert_model_parallel_size=8"},
       }) {
    std::vector<std::string> words{"layout", "--json", "--world", "32", "--"};
    words.insert(words.end(), flags.begin(), flags.end());
    EXPECT_EQ(valuesOf(runWords(words), kSizes), "32 2 1 1 8 2 null null allgather") << flags.back();
  }
  EXPECT_EQ(valuesOf(layoutOf(kScript), kSizes), "32 2 1 1 8 2 256 2 flex deepep");
  EXPECT_EQ(valuesOf(layoutOf(kScript, "--world 64 train.micro_batch_size=1 -- --pp 2"), kSizes),
            "64 2 2 1 8 2 256 1 flex deepep");
  EXPECT_EQ(run("layout --json -- --ep 8", {{"NUM_OF_HYBRID_EP_RANKS_PER_NVLINK_DOMAIN", "4"}}).at("/ranks_per_domain"),
            "4");
}

TEST(Layout, NothingMisspeltPassesSilently) {
  for (const auto& [more, message] : Cases{
           {"policy.megatron_cfg.expert_model_paralel_size=4",
            "did you mean policy.megatron_cfg.expert_model_parallel_size?"},
           {"+policy.megatron_cfg.expert_model_paralel_size=4", "did you mean"},
           {"model.expert_model_parallel_size=4", "did you mean policy.megatron_cfg.expert_model_parallel_size?"},
           {"ep=4", "did you mean policy.megatron_cfg.expert_model_parallel_size?"},
           {"grpo.promts=4", "did you mean grpo.prompts?"},
           {"grpo.temperature=1", "add it with +grpo.temperature=VALUE"},
           {"+grpo.prompts.x=1", "is a value, not a section"},
           {"policy.train_micro_batch_size=0",
            "override policy.train_micro_batch_size: \"train_micro_batch_size\" is \"0\""},
           {"policy.megatron_cfg.moe_token_dispatcher_type=flexx", "give allgather, alltoall or flex"},
           {"policy.megatron_cfg.enabled=false", "does not train with Megatron"},
           {"stray", "is not an override"},
           {"-- --ep 2", "not flags"},
           {"--world 0", "--world"},
           {"--hardware TPU", "give a GPU"},
       }) {
    expectBadInput(layoutOf(kNemoBase, more), message);
  }
  EXPECT_EQ(layoutOf(kNemoBase, "+grpo.temperature=1 ~policy.megatron_cfg.expert_model_parallel_size").at("/ep"), "1");
  for (const auto& [flags, message] :
       Cases{{"--expert-model-paralel-size 8", "did you mean --expert-model-parallel-size?"},
             {"--ep --tp 2", "--ep has no value"},
             {"--tp 2 -num-experts 8", "needs two dashes"},
             {"--ep $EP", "is \"$EP\""},
             {"--lr 1", "has none of Megatron's flags"},
             {"", "give a recipe file"}}) {
    expectBadInput(run("layout --world 8 -- " + flags), message);
  }
}

TEST(Layout, BrokenAndCyclicRecipesNameFileLineAndCause) {
  const TempFolder folder;
  folder.write("b.yaml", "defaults: ./a.yaml\n");
  std::string growing = "policy:\n  k0: aaaaaaaaaaaaaaaa\n";
  std::string chained = "policy:\n";
  for (int at = 0; at < 70; ++at) {
    const std::string key = "k" + std::to_string(at);
    const std::string next = "k" + std::to_string(at + 1);
    growing.append("  ").append(next).append(": ${.").append(key).append("}${.").append(key).append("}\n");
    chained.append("  ").append(key).append(": ${.").append(next).append("}\n");
  }
  for (const auto& [text, message] : Cases{
           {"defaults: b.yaml\n", "b.yaml, line 1: \"defaults\" makes a cycle"},
           {"\ndefaults: gone.yaml\n", "a.yaml, line 2: \"defaults\" names \"gone.yaml\", but there is no file"},
           {"policy:\n  a: ${.b}\n  b: ${policy.a}\n", "a.yaml, line 2: references make a cycle: a -> b -> a"},
           {"policy:\n  a: ${policy}\n", "a.yaml, line 2: this refers to a section that holds it"},
           {"policy:\n  a: ${cluster.size}\n", "a.yaml, line 2: \"a\" refers to \"cluster.size\""},
           {"policy:\n  a: ${div:1,0}\n", "is not a number"},
           {"policy:\n  a: ${b\n", "never closed"},
           {"policy:\n  train_micro_batch_size: ${eval:'2*2'}\n",
            "line 2: \"train_micro_batch_size\" is \"${eval:'2*2'}\""},
           {growing, "too large"},
           {chained, "over the limit of 64"},
           {"model: [1\n", "a.yaml, line 1: this is not YAML"},
           {"model:\n  tensor_model_parallel_size: 2.5\n", "a.yaml, line 2"},
           {"- a\n", "a recipe is a map"},
           {"title: x\n", "not a recipe"},
           {"", "is empty"},
       }) {
    expectBadInput(run("layout " + folder.write("a.yaml", text)), message);
  }
}

TEST(Layout, APythonRecipeIsRefusedAndNotRun) {
  const TempFolder folder;
  const std::string code = "import pathlib\npathlib.Path('" + folder.path() + "/ran').touch()\n";
  for (const std::string& recipe : {folder.write("recipe.py", code), folder.write("recipe", code),
                                    folder.write("launch.sh", "train.sh --nodes 2 --recipe qwen3_pretrain_config"),
                                    std::string("qwen3_pretrain_8gpu_config")}) {
    expectBadInput(run("layout " + recipe), "logger.save_config_filepath=");
  }
  EXPECT_FALSE(std::filesystem::exists(folder.path() + "/ran"));
}

TEST(Interpolation, FollowsOmegaConf) {
  setenv("LAYOUT_TEST_TOKEN", "hunter2", 1);
  setenv("LAYOUT_TEST_SIZE", "5", 1);
  for (const auto& [expression, expected] : Cases{{"${max:${a.n}, 9}", "9"},
                                                  {"${add:${a.list[1]},${a.list.0}}", "30"},
                                                  {"n${a.n}-${..a.n}", "n4-4"},
                                                  {"${alias.n}", "4"},
                                                  {"${a.${a.key}}", "4"},
                                                  {"\\${a.n}", "${a.n}"},
                                                  {"${div:1,4}", "0.25"},
                                                  {"${oc.env:LAYOUT_TEST_SIZE}", "5"},
                                                  {"${oc.env:LAYOUT_TEST_UNSET,'7'}", "7"},
                                                  {"${oc.env:LAYOUT_TEST_TOKEN}", "${oc.env:LAYOUT_TEST_TOKEN}"},
                                                  {"x${now:%H}", "x${now:%H}"}}) {
    Node config = parseYaml("a: {n: 4, key: n, list: [10, 20]}\nalias: ${a}\nb: {}", Place::of("f"));
    config.find("b")->set("value", expression);
    EXPECT_EQ(interpolated(config).findPath("b.value")->text(), expected) << expression;
  }
}

std::vector<std::string> wordsAt(const Ended& ended, const std::string& pointer) {
  std::vector<std::string> words;
  const Node list = parseJson(ended.at(pointer), {});
  for (const Node& word : list.items()) words.push_back(word.text());
  return words;
}

Ended runWith(std::vector<std::string> words, const std::vector<std::string>& more, const Variables& variables = {}) {
  words.insert(words.end(), more.begin(), more.end());
  return runWords(words, variables);
}

TEST(Layout, SuggestionsWorkWhenFedBack) {
  for (const auto& [text, fault] : Cases{{kNemoBase, "policy.megatron_cfg.expert_model_parallel_size=6"},
                                         {kBridge, "model.tensor_model_parallel_size=3"},
                                         {kScript, "train.global_batch_size=100"}}) {
    const TempFile recipe(text);
    const std::vector<std::string> command{"layout", "--json", recipe.path(), fault, "--world", "32"};
    const Ended broken = runWords(command);
    ASSERT_EQ(broken.exit, 1) << broken.out;
    ASSERT_GT(occurrences(broken.out, "\"words\""), 0);
    for (int at = 0; at < occurrences(broken.out, "\"words\""); ++at) {
      std::vector<std::string> words = wordsAt(broken, "/suggestions/" + std::to_string(at) + "/words");
      if (text == kScript && words[0] != "--world") {
        // Overrides win over flags, so the fault has to be a flag too.
        words.insert(words.begin(), {"layout", recipe.path(), "--", "--global-batch-size", "100"});
        EXPECT_EQ(runWords(words).exit, 0) << words[5];
      } else {
        EXPECT_EQ(runWith(command, words).exit, 0) << words[0];
      }
    }
  }
  EXPECT_TRUE(contains(run("layout --world 16 -- --ep 6 --num-experts 64").out, "--expert-model-parallel-size 8"));
}

TEST(Layout, DeterministicOverridesMakeTheRecipeComply) {
  const std::string bridge =
      "comm_overlap: {tp_comm_overlap: true}\nenv_vars: {NCCL_ALGO: Tree, NVTE_ALLOW_NONDETERMINISTIC_ALGO: 0}\n"
      "model: {tp_comm_overlap: true, cross_entropy_loss_fusion: True, moe_router_fusion: true, "
      "moe_router_aux_loss_fusion: null}";
  const std::string nemo = kNemoBase +
                           "    moe_router_fusion: true\n    tp_comm_overlap: true\n"
                           "    model_overrides: {cross_entropy_loss_fusion: true}\n";
  const std::string script = "x.py --ep 2 --cross-entropy-loss-fusion --tp-comm-overlap --moe-router-fusion";
  for (const std::string& text : {bridge, nemo, script}) {
    const TempFile recipe(text);
    const Variables shell{{"NCCL_ALGO", "Tree"}};
    EXPECT_EQ(runWords({"layout", recipe.path()}, shell).exit, 0);
    const std::vector<std::string> command{"layout", "--json", "--deterministic", recipe.path()};
    const Ended refused = runWords(command, shell);
    EXPECT_EQ(refused.exit, 1);
    EXPECT_EQ(occurrences(refused.at("/determinism/violations"), "\"name\""), 4) << refused.out;
    EXPECT_EQ(valuesOf(refused, {"determinism/violations/3/name", "determinism/violations/3/value"}), "NCCL_ALGO Tree");
    const Ended mended = runWith(command, wordsAt(refused, "/determinism/overrides"), shell);
    EXPECT_EQ(valuesOf(mended, {"exit_code", "determinism/overrides"}), "0 []") << mended.err;
  }
  EXPECT_EQ(layoutOf(script, "--deterministic").at("/determinism/remove_flags"),
            R"(["--cross-entropy-loss-fusion","--tp-comm-overlap","--moe-router-fusion"])");
}

TEST(Layout, ReportsARecipesVariableThatHasNoEffectButNoSecret) {
  const Ended ended =
      layoutOf("model: {}\nenv_vars: {OFI_NCCL_GIN_MAX_REQUESTS: 512, HF_TOKEN: hunter2}", "--deterministic");
  EXPECT_TRUE(contains(ended.at("/notes/0"), "OFI_NCCL_GIN_MAX_REQUESTS"));
  EXPECT_TRUE(contains(ended.at("/notes/0"), "no effect"));
  EXPECT_FALSE(contains(ended.out + ended.err, "hunter2"));
}

TEST(Layout, AModelGivesExpertsPerRankAndBytesPerStep) {
  const TempFile config(R"({"hidden_size": 1000, "num_experts": 32, "num_experts_per_tok": 4, "num_hidden_layers": 6,
                            "first_k_dense_replace": 1})");
  const Ended ended = run("layout --json --world 16 --model " + config.path() +
                          " -- --ep 16 --global-batch-size 16 --micro-batch-size 1 --seq-length 100");
  EXPECT_EQ(ended.at("/experts_per_rank"), "2");
  // Tokens x layers x top-k x a row's bytes x 4 passes, of which 7 sixteenths stay in the node and 8 leave it.
  const double all = 1600.0 * 5 * 4 * 2000 * 4;
  EXPECT_EQ(ended.number("/traffic/bytes_per_step/inside_nodes"), all * 7 / 16);
  EXPECT_EQ(ended.number("/traffic/bytes_per_step/between_nodes"), all * 8 / 16);
  EXPECT_LT(ended.number("/traffic/bytes_per_step/between_nodes_once"), all / 4);
}

TEST(Layout, DamagedRecipesAreReadOrRefused) {
  for (const std::string& sample : {kNemoBase, kBridge, kScript}) {
    expectSurvivesDamage(
        sample,
        [](const std::string& text) {
          const TempFile file(text);
          const Report report = reportLayout({.recipe = {.file = file.path()}, .deterministic = true});
          EXPECT_EQ(Ended{.out = report.json}.at("/verdict"), verdictOf(report.exit));
        },
        150);
  }
  expectSurvivesDamage(
      "+policy.megatron_cfg.env_vars={A: '${grpo.prompts}', B: some longer text}",
      [file = std::make_shared<TempFile>(kNemoBase)](const std::string& word) {
        std::ignore = reportLayout({.recipe = {.file = file->path(), .overrides = {word}}});
      },
      100);
  expectSurvivesDamage("Et*11|(tt*2|)*12,t*10|t*10mL",
                       [](const std::string& text) { EXPECT_FALSE(layersByStage(text).empty()); });
}

const std::string kFlex = " --moe-token-dispatcher-type flex --moe-flex-dispatcher-backend ";

TEST(Layout, OwnOptionsAmongMegatronsAndUnknownBackendsAreRefused) {
  for (const std::string own : {"--deterministic", "--json", "--model x", "--world=8", "--hardware H100"}) {
    expectBadInput(run("layout -- --ep 8 " + own), "put it before --");
  }
  expectBadInput(run("layout -- --ep 8" + kFlex + "hybrid_ep"), "did you mean hybridep?");
  EXPECT_EQ(run("layout -- --ep 8" + kFlex + "ncclep").exit, 0);
}

TEST(Layout, WithoutRanksPerDomainEpHasToFitARack) {
  const std::string flags = "layout --json --" + kFlex + "hybridep --ep ";
  EXPECT_EQ(valuesOf(run(flags + "128 USE_MNNVL=1"), {"exit_code", "problems/0/rule"}), "1 domain_size");
  EXPECT_TRUE(contains(run(flags + "64 USE_MNNVL=1").at("/passed"), "domain_size"));
  EXPECT_EQ(run(flags + "128 USE_MNNVL=0").exit, 0);
  EXPECT_EQ(occurrences(run(flags + "128").at("/skipped"), "\"domain"), 2);
}

TEST(Layout, OptionsThatABridgeFileLacksAreNotVouchedFor) {
  const TempFile recipe("model: {tp_comm_overlap: false}");
  const std::vector<std::string> command{"layout", "--json", "--deterministic", recipe.path()};
  const Ended open = runWords(command);
  EXPECT_EQ(open.at("/determinism/unchecked"), R"(["cross_entropy_loss_fusion","moe_router_aux_loss_fusion"])");
  EXPECT_FALSE(contains(run("layout --deterministic " + recipe.path()).out, "keeps"));
  EXPECT_EQ(runWith(command, wordsAt(open, "/determinism/overrides"), {}).at("/determinism/unchecked"), "[]");
}

TEST(Layout, DeterministicModeAppliesTheRulesAboutOptions) {
  for (const char* recipe :
       {"x.py --deterministic-mode --tp-comm-overlap", "model: {deterministic_mode: true, tp_comm_overlap: true}"}) {
    EXPECT_EQ(valuesOf(layoutOf(recipe), {"exit_code", "problems/0/rule"}), "1 deterministic_mode");
    EXPECT_EQ(layoutOf(recipe, "model.tp_comm_overlap=false", {{"NCCL_ALGO", "Tree"}}).exit, 0);
  }
  const Ended fused = layoutOf("x.py --deterministic-mode --moe-router-fusion");
  EXPECT_EQ(fused.exit, 0);
  EXPECT_TRUE(contains(fused.at("/skipped"), "depends on the versions"));
}

}  // namespace
}  // namespace crossdock::tools
