#include <fmt/core.h>

#include <string>
#include <utility>
#include <vector>

#include "common/input/text_file.hpp"
#include "common/model/model.hpp"
#include "measure/workload/random.hpp"
#include "measure/workload/routing_file.hpp"
#include "program.hpp"

namespace crossdock::tools {
namespace {

using namespace std::string_literals;
using Cases = std::vector<std::pair<std::string, std::string>>;

RoutingFile routingOf(const std::string& text) { return readRoutingFile(TempFile(text).path()); }
Model modelOf(const std::string& text) { return readModelConfig(TempFile(text).path()); }

std::string utf16(const std::string& ascii, bool bigEndian) {
  std::string bytes;
  for (const char c : ascii) bytes += bigEndian ? std::string{'\0', c} : std::string{c, '\0'};
  return bytes;
}

const std::string kTrace = "expert_0,expert_1,weight_0,weight_1\n3,1,0.75,0.25\n0,-1,1,\n";
const std::string kShape = R"("hidden_size": 64, "num_experts": 8, "num_experts_per_tok": 2)";

TEST(TextFile, DecodesUtf16BeyondAsciiAndRefusesWhatIsTooLong) {
  const TempFile file("\xff\xfe\xe9\x00\xac\x20\x3d\xd8\x00\xde\r\0\n\0"s);
  EXPECT_EQ(readTextFile(file.path(), 14), "\u00e9\u20ac\U0001f600\n");
  EXPECT_TRUE(contains(errorOf([&] { std::ignore = readTextFile(file.path(), 13); }), "over the limit of 13 B"));
  EXPECT_TRUE(contains(errorOf([] { std::ignore = readTextFile("/dev/zero", 1 << 20); }), "over the limit"));
  EXPECT_TRUE(contains(errorOf([] { std::ignore = readTextFile(::testing::TempDir(), 9); }), "Is a directory"));
}

TEST(TextFile, RefusesUtf16ThatIsUnmarkedOrCutShort) {
  EXPECT_TRUE(contains(errorOf([] { routingOf(utf16(kTrace, false)); }), "without its byte-order mark"));
  EXPECT_TRUE(contains(errorOf([] { routingOf("\xff\xfe" + utf16(kTrace, false) + '0'); }), "cut short"));
}

TEST(RoutingFile, ReadsATraceHoweverItWasSaved) {
  for (const std::string& text : {
           kTrace,
           "\xef\xbb\xbf" + kTrace,
           "\xff\xfe" + utf16(kTrace, false),
           "\xfe\xff" + utf16(kTrace, true),
           "# " + kTrace,
           "Layer 3, \"morning\" run\n\n" + kTrace + ",,,\n\n# the end",
           "expert_0,expert_1,weight_0,weight_1\r\n3,1,0.75,0.25\r\n0,-1,1,nan"s,
           "expert_0,expert_1,weight_0,weight_1\r3,1,7.5e-1,.25\r0,-1,1\r"s,
           "sep=;\nExpert 0;EXPERT_1;Weight 0;Weight 1;\n3;1;0,75;0,25;\n0;-1;1;;\n"s,
           "\texpert_0\texpert_1\tweight_0\tweight_1\n0\t3.0\t1.0\t0.75\t0.25\n1\t0.0\t-1.0\t1\t0\n"s,
           "expert_0   expert_1 weight_0 weight_1  \n   3  1 0.75  0.25\n0 -1 1 0 \n"s,
           "weight_1,text,expert_1,expert_0,weight_0\n0.25,\"a,\"\"b\"\"\nc\",1, \"3\" ,0.75\n0,5\" disk,-1,0,1\n"s,
           "expert_0,expert_1,weight_0,weight_1\n3,1,0.75,0.25\nexpert_0,expert_1,weight_0,weight_1\n0,-1,1,0\n"s,
       }) {
    SCOPED_TRACE(text);
    const RoutingFile file = routingOf(text);
    EXPECT_EQ(file.topk, 2);
    EXPECT_EQ(file.ids, (std::vector{3, 1, 0, -1}));
    EXPECT_EQ(file.weights, (std::vector{0.75F, 0.25F, 1.0F, 0.0F}));
  }
}

TEST(RoutingFile, AddsUpTheLoadsOfAllLayers) {
  const RoutingFile file = routingOf("expert count by layer\nlayer,expert,count\n0,0,5\n0,2,1\n7,0,2e1\n");
  EXPECT_EQ(file.loads, (std::vector<double>{25, 0, 1}));
  EXPECT_TRUE(file.repeatsExperts);
  EXPECT_FALSE(routingOf("expert,count\n0,5\n2,1\n").repeatsExperts);
}

TEST(RoutingFile, NamesTheLineAndTheCause) {
  for (const auto& bad : Cases{
           {" \n", "is empty"},
           {"\x1f\x8b\x08", "gzip"},
           {"ab\0\0"s, "is not text"},
           {"1,2\n3,4\n", "has no header"},
           {"expert_0" + std::string(5000, ',') + "\n1\n", "at most 4096 columns"},
           {"expert_0\n", "no rows"},
           {"expert_1,expert_2\n1,2\n", "line 1: column expert_0 is missing"},
           {"expert_0,Expert 0\n1,2\n", "two columns are called expert_0"},
           {"expert_0,expert_1,weight_0\n1,2,1\n", "2 expert columns but 1 weight column"},
           {"title\n\nexpert_0,expert_1\n1,2\n\n3\n", R"(line 6: "expert_1" is missing)"},
           {"x,expert_0\n\"a\nb\",1\nc,1.5\n", R"(line 4: "expert_0" is "1.5")"},
           {"expert_0\n-2\n", R"(is "-2")"},
           {"expert_0\n4294967297\n", R"(is "4294967297")"},
           {"expert_0,weight_0\n1,nan\n", R"("weight_0" is "nan")"},
           {"expert_0,weight_0\n1,0,5\n", "decimal comma"},
           {"expert_0,text\n1,\"open\n2,x\n", "line 2: a quote is never closed"},
           {"expert;count\n1;204.000\n", R"(is "204.000")"},
           {"layer,expert,count\n0,1,5\n0,2,5\nTotal,3,10\n", "line 4: this row looks like a total"},
           {"expert,count\n1,-3\n", R"("count" is "-3")"},
       }) {
    EXPECT_TRUE(contains(errorOf([&] { routingOf(bad.first); }), bad.second));
  }
}

TEST(Files, DamagedOnesAreReadSoundlyOrRefused) {
  constexpr std::string_view kNoise = "\",;\t \n\r#-.019e\\{}[]:";
  Random random(1, Stream::kRows);
  const auto damaged = [&](std::string text) {
    for (std::uint32_t edits = 1 + random.below(3); edits > 0; --edits) {
      text.replace(random.below(text.size()), random.below(3), random.below(2), kNoise[random.below(kNoise.size())]);
    }
    return text;
  };
  int refused = 0;
  for (int trial = 0; trial < 500; ++trial) {
    refused += int{!errorOf([&] {
                      const RoutingFile file = routingOf(damaged(kTrace));
                      EXPECT_EQ(std::ssize(file.ids), file.rows * file.topk);
                    }).empty()};
    refused += int{!errorOf([&] {
                      const Model model = modelOf(damaged('{' + kShape + '}'));
                      EXPECT_TRUE(model.hidden > 0 && model.topk > 0 && model.topk <= model.experts);
                    }).empty()};
  }
  EXPECT_GT(refused, 100);
  EXPECT_LT(refused, 1000);
}

TEST(Model, PresetsAnswerToTheNamesThatPeopleUse) {
  for (const auto& [typed, name] : Cases{
           {"qwen3_30b_a3b", "Qwen3-30B-A3B"},
           {"Qwen/Qwen3-30B-A3B-Instruct-2507", "Qwen3-30B-A3B"},
           {"mistralai--Mixtral-8x7B-v0.1", "Mixtral-8x7B"},
           {"olmoe", "OLMoE-1B-7B"},
           {"glm-4.5", "GLM-4.5"},
           {"GLM 4.5 Air", "GLM-4.5-Air"},
           {"ibm-granite/granite-3.0-1b-a400m-instruct", "Granite-1B-A400M"},
           {"granite-3b", "Granite-3B-A800M"},
       }) {
    EXPECT_EQ(findModel(typed).name, name);
  }
  for (const auto& bad : Cases{
           {"gpt-oss", "could be gpt-oss-20b or gpt-oss-120b"},
           {"Qwen3.5-35B-A3B", "neither a file nor a preset"},
           {"", "neither a file nor a preset"},
           {"/no/such/Kimi-K2", "neither a file nor a preset"},
           {"kimi.json", "No such file"},
       }) {
    EXPECT_TRUE(contains(errorOf([&] { std::ignore = findModel(bad.first); }), bad.second));
  }
}

TEST(Model, ConfigsFallBackOnTheirFamilysRule) {
  EXPECT_EQ(modelOf(R"({"model_type": "glm4_moe", "n_group": null, )" + kShape + '}').rule.describe(),
            "sigmoid, bias, renormalised");
  EXPECT_EQ(modelOf(R"({"model_type": "olmoe", )" + kShape + '}').rule.describe(), "softmax");
  const Model nested =
      modelOf(R"({"hidden_size": 1, "a": [-Infinity, NaN, "\"NaN"], "text_config": {)" + kShape + "}}");
  EXPECT_EQ(nested.hidden, 64);
}

TEST(Model, SaysWhatItAssumes) {
  EXPECT_EQ(modelOf(R"({"model_type": "mixtral", )" + kShape + '}').assumption, "");
  EXPECT_TRUE(contains(modelOf(R"({"model_type": "novel", )" + kShape + '}').assumption, "\"novel\" is not known"));
  const Model latent =
      modelOf(R"({"model_type": "nemotron_h", "moe_latent_size": 8, "moe_latent_size": 16, )" + kShape + '}');
  EXPECT_EQ(latent.hidden, 16);
  EXPECT_TRUE(contains(latent.assumption, "assumed to be sigmoid, bias"));
}

TEST(Model, BadConfigsNameTheCause) {
  for (const auto& bad : Cases{
           {"{\n\"a\": }", "line 2: this is not JSON"},
           {"[1]", "not a JSON object"},
           {std::string(100'000, '['), "deeper than 64"},
           {R"({"hidden_size": 64})", "has no num_experts"},
           {R"({"num_experts": 2.5})", R"("num_experts" is "2.5")"},
           {R"({"num_experts": 1e99})", "from 1 to 65536"},
           {R"({"num_experts": 4, "num_experts_per_tok": 5})", "from 1 to 4"},
           {R"({"experts_per_token": 3, )" + kShape + '}', R"(give "2", as "num_experts_per_tok" does)"},
           {R"({"scoring_func": "tanh", )" + kShape + '}', "give softmax, sigmoid or sqrtsoftplus"},
           {R"({"n_group": 3, )" + kShape + '}', "check n_group"},
       }) {
    EXPECT_TRUE(contains(errorOf([&] { modelOf(bad.first); }), bad.second));
  }
}

TEST(Model, PresetsAgreeWithThePublishedShapes) {
  const auto config = [](const char* type, int hidden, int experts, int topk, const std::string& router = "") {
    return fmt::format(R"({{"model_type": "{}", "hidden_size": {}, "num_experts": {}, "num_experts_per_tok": {}, {}}})",
                       type, hidden, experts, topk, router);
  };
  const std::string normed = R"("norm_topk_prob": true, )";
  const std::string scaled = normed + R"("topk_method": "noaux_tc", "routed_scaling_factor": )";
  for (const auto& [name, text] : Cases{
           {"Qwen/Qwen3-30B-A3B", config("qwen3_moe", 2048, 128, 8, normed)},
           {"Qwen/Qwen3-235B-A22B", config("qwen3_moe", 4096, 128, 8, normed)},
           {"deepseek-ai/DeepSeek-V3",
            config("deepseek_v3", 7168, 256, 8, scaled + R"(2.5, "n_group": 8, "topk_group": 4)")},
           {"deepseek-ai/DeepSeek-V4-Flash", config("deepseek_v4", 4096, 256, 6, scaled + "1.5")},
           {"mistralai/Mixtral-8x7B-v0.1", config("mixtral", 4096, 8, 2)},
           {"moonshotai/Kimi-K2-Instruct", config("kimi_k2", 7168, 384, 8, scaled + "2.827")},
           {"openai/gpt-oss-20b", config("gpt_oss", 2880, 32, 4)},
           {"openai/gpt-oss-120b", config("gpt_oss", 2880, 128, 4)},
       }) {
    const Model published = modelOf(text);
    const Model preset = findModel(name);
    EXPECT_EQ(std::tie(published.hidden, published.experts, published.topk, published.rule),
              std::tie(preset.hidden, preset.experts, preset.topk, preset.rule))
        << name;
  }
}

}  // namespace
}  // namespace crossdock::tools
