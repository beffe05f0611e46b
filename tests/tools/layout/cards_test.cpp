#include <unistd.h>

#include <array>
#include <filesystem>
#include <map>

#include "common/document/document.hpp"
#include "recipes/card/card.hpp"
#include "support.hpp"

namespace crossdock::tools {
namespace {

namespace fs = std::filesystem;

const std::string kEp64 = R"(model:
  tensor_model_parallel_size: 1
  pipeline_model_parallel_size: 1
  context_parallel_size: 1
  expert_model_parallel_size: 64
  expert_tensor_parallel_size: 1
  moe_token_dispatcher_type: flex
  moe_flex_dispatcher_backend: hybridep
train: {global_batch_size: 2048, micro_batch_size: 1}
)";

/// The recipe of data/card-v1.yaml.
const std::string kSmall = R"(cluster: {num_nodes: 2, gpus_per_node: 2}
policy:
  train_global_batch_size: 16
  train_micro_batch_size: 1
  megatron_cfg:
    expert_model_parallel_size: 4
    moe_token_dispatcher_type: flex
    moe_flex_dispatcher_backend: hybridep
    hybridep_num_ranks_per_nvlink_domain: 2
    env_vars: {NCCL_ALGO: Ring}
)";

const std::string kTrainingReport = R"({"format_version": 1, "command": "train_step", "verdict": "PASS", "ranks": 4,
  "nodes": 2, "digest": "00ff", "dispatcher": "flex", "experts": 128, "provider": "efa", "final_loss": 3.50})";

std::string replaced(std::string text, const std::string& from, const std::string& to) {
  return text.replace(text.find(from), from.size(), to);
}

std::string fixture(const std::string& name) { return sourceFile("tests/tools/layout/data/" + name); }

Ended check(const std::string& card, const std::string& recipe, const std::string& more = "") {
  return run("card check --json " + card + " --recipe " + TempFile(recipe).path() + " " + more);
}

std::string stated(const ParallelLayout& layout) {
  std::string text;
  for (const FieldInfo& info : fields()) {
    if (info.role == FieldRole::kInput || info.field == LayoutField::kGpusPerNode || !layout[info.field]) continue;
    text.append(text.empty() ? "" : " ").append(info.name).append("=").append(layout.text(info.field));
  }
  return text;
}

TEST(BridgeCard, DriftIsCaughtAndNoFileChanges) {
  const TempFile file(fixture("bridge-card.yaml"));
  const std::string& card = file.path();
  const std::string choice = "--item pretrain_performance --hardware GB300 ";
  const Ended same = check(card, kEp64, choice);
  EXPECT_EQ(same.exit, 0) << same.out;
  EXPECT_TRUE(contains(same.at("/unknown"), R"("dispatcher","ranks_per_domain")"));
  EXPECT_TRUE(contains(same.at("/unchecked"), "world"));

  const TempFile drifted(
      replaced(replaced(kEp64, "size: 64", "size: 32"), "micro_batch_size: 1", "micro_batch_size: 2"));
  const Ended text = run("card check " + card + " --recipe " + drifted.path() + " " + choice);
  EXPECT_EQ(text.exit, 1);
  EXPECT_TRUE(contains(text.out, "EP (64 -> 32), MBS (1 -> 2). It needs re-verification"));
  EXPECT_EQ(check(card, drifted.read(), choice).at("/drift"), R"(["ep","mbs"])");

  EXPECT_EQ(check(card, kEp64, choice + "--world 128").exit, 0);
  EXPECT_EQ(check(card, kEp64, choice + "--world 256").at("/drift"), R"(["world"])");
  // CP would default to the card's 1, but a partial config does not say so.
  EXPECT_EQ(valuesOf(check(card, kEp64, choice + "~model.context_parallel_size"), {"exit_code", "missing"}),
            R"(2 ["cp"])");
  // The card's DP=2 is the expert DP.
  EXPECT_EQ(check(card, kEp64, "--item pretrain_performance --hardware gb200 --world 128").exit, 0);
  EXPECT_EQ(check(card, kEp64, "--item pretrain_performance --hardware GB200 model.moe_flex_dispatcher_backend=deepep")
                .at("/drift"),
            R"(["dispatcher"])");
  EXPECT_EQ(file.read(), fixture("bridge-card.yaml"));
}

TEST(BridgeCard, EveryRunGivesWhatItsCommandFeaturesAndProseState) {
  const TempFile file(fixture("bridge-card.yaml"));
  for (const auto& [item, layout] : Cases{
           {"hf_to_megatron_gpu", "world=8 tp=2 ep=4 etp=1"},
           {"pretrain", "ep=64"},
           {"sft", "world=16 cp=2 ep=8 dispatcher=flex deepep"},
           {"pretrain_weak_scaling", "world=128 ep=64 gbs=2048 mbs=1"},
       }) {
    const Card card = readCard(file.path(), {.item = item, .world = 128});
    EXPECT_EQ(stated(card.layout), layout) << item;
    EXPECT_EQ(card.notes, std::vector<std::string>());
  }
}

TEST(BridgeCard, ProseIsReadAsItIsMeant) {
  for (const auto& [prose, expected] : Cases{
           {"TP1/PP4/VP4/CP1/EP64/ETP1.", "tp=1 pp=4 vp=4 cp=1 ep=64 etp=1"},
           {"MBS1/GBS32, DP16, SP off, VPP3", "vp=3 gbs=32 mbs=1 sequence_parallel=off"},
           {"TP8/EP8/SP-on, DeepEP", "tp=8 ep=8 sequence_parallel=on dispatcher=flex deepep"},
           {"On 1,024 H100 GPUs (128 nodes x 8 GPUs), GBS/MBS 16,384/1", "world=1024 gbs=16384 mbs=1"},
           {"On 16x H100 at sequence length 32K and TP/DP/EP = 2/8/4", "world=16 tp=2 ep=4 sequence_length=32768"},
           {"GBS/MBS 32/1, though it moved from GBS 16", "gbs=32 mbs=1"},
           {"Once EP8 and later EP16", ""},
           {"MTP2, RP2, STEP 3, EP 1.5, TP2x, 4 H100 nodes, GBS/MBS 8", ""},
           {"HybridEP 32 SMs, without DeepEP", "dispatcher=flex hybridep"},
           {"HybridEP is disabled", ""},
       }) {
    ParallelLayout layout;
    std::vector<std::string> notes;
    addFromProse(layout, prose, notes);
    EXPECT_EQ(stated(layout), expected) << prose;
    EXPECT_EQ(notes.size(), prose.starts_with("Once") ? 1 : 0);
  }
}

TEST(BridgeCard, OneRunHasToBeChosen) {
  const TempFile card(fixture("bridge-card.yaml"));
  EXPECT_EQ(stated(readCard(card.path(), {.item = "sft"}).layout), "world=16 cp=2 ep=8 dispatcher=flex deepep");
  EXPECT_EQ(check(card.path(), kEp64, "--item pretrain_weak_scaling --world 128").exit, 0);
  EXPECT_EQ(check(card.path(), kEp64, "--item pretrain_weak_scaling --variant 64").at("/drift"), R"(["gbs"])");
  EXPECT_EQ(valuesOf(check(card.path(), kEp64, "--item pretrain"), {"exit_code", "status"}), "2 unverified");
  for (const auto& [more, message] : Cases{{"", "--item hf_to_megatron_gpu  (verified)"},
                                           {"--item pretrain_performance", "--hardware GB300"},
                                           {"--item pretrian", "nothing matches --item \"pretrian\""},
                                           {"--item sft --hardware B200", "nothing matches --hardware"}}) {
    const Ended ended = check(card.path(), kEp64, more);
    EXPECT_EQ(ended.exit, 64);
    EXPECT_TRUE(contains(ended.err, message));
  }
}

void expectDriftFromSmallIsCaught(const std::string& card) {
  const Ended same = check(card, kSmall);
  EXPECT_EQ(valuesOf(same, {"exit_code", "notes"}), "0 []") << same.out;
  for (const auto& [change, field] : Cases{
           {"policy.megatron_cfg.hybridep_num_ranks_per_nvlink_domain=4", "ranks_per_domain"},
           {"~policy.megatron_cfg.hybridep_num_ranks_per_nvlink_domain", "ranks_per_domain"},
           {"policy.megatron_cfg.moe_flex_dispatcher_backend=deepep", "dispatcher"},
           {"policy.megatron_cfg.moe_token_dispatcher_type=alltoall", "dispatcher"},
           {"policy.megatron_cfg.num_layers_in_last_pipeline_stage=3", "last_stage_layers"},
           {"policy.megatron_cfg.env_vars.NCCL_ALGO=Tree", "NCCL_ALGO"},
           {"policy.megatron_cfg.env_vars.NCCL_PROTO=LL", "NCCL_PROTO"},
           {"cluster.num_nodes=4", "world"},
       }) {
    EXPECT_EQ(valuesOf(check(card, kSmall, change), {"exit_code", "drift"}), "1 [\"" + field + "\"]") << change;
  }
  EXPECT_EQ(check(card, kSmall, "~policy.train_global_batch_size").exit, 2);
  EXPECT_EQ(check(card, kSmall, "~cluster").exit, 0);
}

TEST(Card, RecordsARealProbeAndCatchesDrift) {
  const Ended probe = run("probe --json --nodes 2,2 --device cpu --tokens 4 --hidden 64");
  ASSERT_EQ(probe.exit, 0) << probe.err;
  const TempFolder folder;
  const std::string card = folder.path() + "/card.yaml";
  const Ended recorded = run("card record --json --recipe " + folder.write("small.yaml", kSmall) + " --report " +
                             folder.write("probe.json", probe.out) + " -o " + card);
  ASSERT_EQ(recorded.exit, 0) << recorded.out;
  const Ended written{.out = writeJson(readYaml(card))};
  EXPECT_EQ(written.at(""), recorded.at("/card"));
  EXPECT_EQ(valuesOf(written, {"verification/digest", "verification/provider", "verification/versions/crossdock"}),
            valuesOf(probe, {"digest", "provider", "version"}));
  EXPECT_EQ(valuesOf(written, {"format_version", "layout/dp", "verification/shape/hidden", "verification/loopback",
                               "verification/figures/wrong_bits"}),
            "1 4 64 true 0");
  expectDriftFromSmallIsCaught(card);
}

TEST(Card, RecordsARealBenchmarkToStandardOutput) {
  const TempFile bench(run("bench --json --ranks 2 --device cpu --tokens 4 --hidden 64 --iterations 2 --warmup 1").out);
  const std::string flags = " -- --expert-model-parallel-size 2 --hidden-size 64";
  const TempFile card(run("card record --report " + bench.path() + flags).out);
  EXPECT_EQ(readYaml(card.path()).findPath("verification.figures.round_trip_us")->text(),
            readJson(bench.path()).find("round_trip_us")->text());
  EXPECT_EQ(run("card check " + card.path() + flags).exit, 0);
  EXPECT_EQ(
      run("card check --json " + card.path() + flags + " NUM_OF_HYBRID_EP_RANKS_PER_NVLINK_DOMAIN=2").at("/drift"),
      R"(["ranks_per_domain"])");
}

TEST(Card, ACardOfVersionOneStillOpens) { expectDriftFromSmallIsCaught(TempFile(fixture("card-v1.yaml")).path()); }

TEST(Card, BadCardsNameTheCause) {
  const std::string card = fixture("card-v1.yaml");
  for (const auto& [text, message] :
       Cases{{replaced(card, "format_version: 1", "format_version: 2"), "upgrade Crossdock"},
             {replaced(card, " ep: 4", " ep: four"), "\"ep\" is \"four\""},
             {card.substr(0, card.find("shape:")), "has no \"verification\""},
             {kSmall, "this is not a card"}}) {
    const Ended ended = check(TempFile(text).path(), kSmall);
    EXPECT_EQ(ended.exit, 64);
    EXPECT_TRUE(contains(ended.err, message));
  }
}

TEST(Card, ARunThatFailedOrWasOfSomethingElseIsRefused) {
  const TempFolder folder;
  const std::string card = folder.write("card.yaml", fixture("card-v1.yaml"));
  const std::string command = "card record -o " + card + " --recipe " + folder.write("small.yaml", kSmall) +
                              " policy.megatron_cfg.env_vars.CROSSDOCK_PROVIDER=efa --model qwen3-30b --report ";
  struct Case {
    std::string from, to;
    int exit;
    std::string message;
  };
  for (const Case& bad : std::vector<Case>{{"PASS", "FAIL", 1, "only a run that passed"},
                                           {"PASS", "INCONCLUSIVE", 1, "only a run that passed"},
                                           {"\"ranks\": 4", "\"ranks\": 2", 1, "the run had 2 ranks"},
                                           {"\"nodes\": 2", "\"nodes\": 1", 1, "stayed on one node"},
                                           {"128", "64", 1, "experts is 64, but the recipe's is 128"},
                                           {"flex", "alltoall", 1, "dispatcher is alltoall"},
                                           {"efa", "net", 1, "the recipe pins \"efa\""},
                                           {"train_step", "doctor", 64, "give the report of a probe"},
                                           {"\"format_version\": 1", "\"format_version\": 2", 64, "a later release"},
                                           {"\"ranks\"", "\"rank\"", 64, "there is no \"ranks\""}}) {
    const Ended ended = run(command + folder.write("report.json", replaced(kTrainingReport, bad.from, bad.to)));
    EXPECT_EQ(ended.exit, bad.exit) << bad.to;
    EXPECT_TRUE(contains(ended.out + ended.err, bad.message));
  }
  const std::string good = command + folder.write("report.json", kTrainingReport);
  EXPECT_TRUE(contains(run(good + " policy.train_global_batch_size=6").out, "GBS 6 is not a multiple"));
  EXPECT_TRUE(contains(run(good + " -o " + folder.path() + "/small.yaml").err, "will not be replaced"));
  EXPECT_EQ(readYaml(card).findPath("verification.command")->text(), "probe");
  EXPECT_EQ(run(good).exit, 0);
  EXPECT_EQ(readYaml(card).findPath("verification.figures.final_loss")->text(), "3.50");
}

TEST(Card, HoldsNoSecretOrHostAndKeepsOddValuesWhole) {
  std::array<char, 256> host{};
  gethostname(host.data(), host.size() - 1);
  const std::string odd = "a \"b\" 'c' $d\n#e: f";
  const Variables variables{{"HF_TOKEN", "private1"},
                            {"CROSSDOCK_TOKEN", "private2"},
                            {"CROSSDOCK_NODE", "private3"},
                            {"NCCL_COMM_ID", "private4"},
                            {"NCCL_TOPO", "/home/private5/x"},
                            {"MASTER_ADDR", "private6"},
                            {"NCCL_A", "private7.example.org"},
                            {"NCCL_B", "private8:29500"},
                            {"NCCL_C", "10.1.2.3"},
                            {"NCCL_D", host.data()},
                            {"NCCL_API_KEY", "private9"},
                            {"NCCL_PROTO", odd},
                            {"CUBLAS_WORKSPACE_CONFIG", ":4096:8"}};
  Node recipe = parseYaml(kSmall, {});
  Node& own = recipe.find("policy")->find("megatron_cfg")->set("env_vars", Node::map());
  for (const auto& [name, value] : variables) own.set(name, value);
  const TempFolder folder;
  const std::string file = folder.write("private/small.yaml", writeYaml(recipe));
  const TempFile report(replaced(kTrainingReport, "{", R"({"hosts": ["private10"], "settings": {"x": "private11"},)"));
  for (const char* name : {"/card.yaml", "/card.json"}) {
    const std::string card = folder.path() + name;
    ASSERT_EQ(runWords({"card", "record", "--recipe", file, "--report", report.path(), "-o", card}, variables).exit, 0);
    const Node root = readYaml(card);
    const std::string kept = writeJson(Node::map({{"CUBLAS_WORKSPACE_CONFIG", ":4096:8"}, {"NCCL_PROTO", odd}}));
    EXPECT_EQ(writeJson(root.require("environment")), kept);
    EXPECT_EQ(root.findPath("verification.environment.NCCL_PROTO")->text(), odd);
    EXPECT_EQ(root.findPath("verification.environment.NCCL_D"), nullptr);
    EXPECT_FALSE(contains(writeYaml(root), "private"));
    EXPECT_EQ(runWords({"card", "check", card, "--recipe", file}).exit, 0);
  }
}

TEST(Card, DamagedCardsAndReportsAreReadOrRefused) {
  expectSurvivesDamage(
      fixture("bridge-card.yaml"),
      [](const std::string& text) {
        const TempFile card(text);
        for (const char* item : {"sft", "pretrain_performance", "pretrain_weak_scaling"}) {
          std::ignore =
              readCard(card.path(), {.item = item, .hardware = item[0] == 's' ? "H100" : "GB300", .world = 64});
        }
      },
      200);
  const TempFile recipe(kSmall);
  expectSurvivesDamage(
      fixture("card-v1.yaml"),
      [&](const std::string& text) {
        std::ignore = checkCard({.card = TempFile(text).path(), .recipe = {.file = recipe.path()}});
      },
      150);
  expectSurvivesDamage(
      kTrainingReport,
      [&](const std::string& text) {
        const TempFile card;
        const Report report = recordCard({{.file = recipe.path()}, TempFile(text).path(), card.path()});
        EXPECT_EQ(card.read().empty(), report.exit != ExitCode::kPass);
      },
      150);
}

TEST(Card, TheLayoutHasToFitTheHardware) {
  const TempFile report(R"({"format_version": 1, "command": "probe", "verdict": "PASS", "ranks": 16, "nodes": 2})");
  const std::string record = "card record --report " + report.path() + " --hardware ";
  const std::string flags = " -- --ep 16 NUM_OF_HYBRID_EP_RANKS_PER_NVLINK_DOMAIN=16";
  EXPECT_EQ(run(record + "H100" + flags).exit, 1);
  EXPECT_EQ(run(record + "node17" + flags).exit, 64);
  const std::string card = run(record + "GB300" + flags).out;
  EXPECT_EQ(run("card check " + TempFile(card).path() + flags).exit, 0);
  EXPECT_EQ(run("card check " + TempFile(replaced(card, "GB300", "H100")).path() + flags).exit, 1);
}

TEST(Card, ARunOnCpusOrLoopbackDoesNotVerifyAGpuCluster) {
  const std::string head = R"({"format_version": 1, "command": "probe", "verdict": "PASS", "ranks": 16, "nodes": 2, )";
  for (const auto& [ran, expected] :
       Cases{{R"("device": "cpu"})", "2 unverified command probe, ranks 16, nodes 2, device cpu"},
             {R"("device": "cuda", "fabric": {"loopback": true}})",
              "2 unverified command probe, ranks 16, nodes 2, device cuda, on loopback"},
             {R"("device": "cuda", "fabric": {"loopback": false}})",
              "0 verified command probe, ranks 16, nodes 2, device cuda"}}) {
    const TempFile report(head + ran);
    const std::string record = "card record --report " + report.path();
    const TempFile named(run(record + " --hardware GB300 -- --ep 16").out);
    const TempFile unnamed(run(record + " -- --ep 16").out);
    for (const std::string& card : {named.path(), unnamed.path() + " --hardware GB300"}) {
      EXPECT_EQ(valuesOf(run("card check --json " + card + " -- --ep 16"), {"exit_code", "status", "run"}), expected);
    }
  }
}

TEST(Card, NumbersOfGpusAloneProveNothing) {
  const TempFile card("items: {pretrain: {H100: {status: verified, command: train.sh --nodes 2 --gpus-per-node 2}}}");
  EXPECT_EQ(check(card.path(), kSmall).exit, 2);
}

TEST(Card, ARunOnOneNodeShowsNothingAboutANetwork) {
  const TempFile report(R"({"format_version": 1, "command": "probe", "verdict": "PASS", "ranks": 6, "nodes": 1})");
  const std::string record = "card record --report " + report.path();
  const std::string flags = " -- --ep 6 CROSSDOCK_PROVIDER=efa";
  const Ended noted = run(record + flags);
  EXPECT_EQ(noted.exit, 0);
  EXPECT_TRUE(contains(noted.err, "used no network, so it shows nothing about the provider \"efa\""));
  for (const std::string& spanning :
       {" --hardware GB300" + flags, " --world 24 --gpus-per-node 8" + flags, " --world 6" + flags + " --nnodes 2"}) {
    EXPECT_TRUE(contains(run(record + spanning).err, "spans nodes")) << spanning;
  }
}

}  // namespace
}  // namespace crossdock::tools
