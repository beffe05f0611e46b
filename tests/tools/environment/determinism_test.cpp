#include <fmt/core.h>

#include <map>

#include "common/determinism/rules.hpp"
#include "program.hpp"

namespace crossdock::tools {
namespace {

struct VariableCase {
  std::string name;
  std::vector<std::string> accepted;
  std::vector<std::string> refused;
};

const std::vector<VariableCase> kCases{
    {"NCCL_ALGO",
     {"Ring", "CollnetDirect", "CollnetChain", "^NVLS", " Ring , CollnetChain"},
     {"Tree", "Ring,Tree", "NVLS", "Ring,NVLS", "ring", "", " ", ",", "Ring;Tree"}},
    {"NVTE_ALLOW_NONDETERMINISTIC_ALGO", {"0"}, {"1", "", "00", "false"}},
    {"CUBLAS_WORKSPACE_CONFIG", {":4096:8", ":16:8"}, {":4096:2", "4096:8", ""}},
    {"NCCL_EP_HT_EM_AG_SCAN_MODE", {"1"}, {"0", "10", ""}},
    {"MAMBA_DETERMINISTIC", {"", "1", "1x"}, {"0", "true", " 1"}},
    {"CAUSAL_CONV1D_DETERMINISTIC", {"", "1", "1x"}, {"0", "true"}},
    {"TRITON_CACHE_AUTOTUNING", {"0"}, {"1", "2", ""}},
};

TEST(Determinism, EachVariableRuleCatchesItsFaultsAndPassesTheirTwins) {
  ASSERT_EQ(kCases.size(), variableRules().size());
  for (const auto& [name, accepted, refused] : kCases) {
    for (const std::string& value : accepted) {
      EXPECT_TRUE(variableViolations({{name, {value, "test"}}}).empty()) << name << '=' << value;
    }
    for (const std::string& value : refused) {
      const std::vector<Violation> found = variableViolations({{name, {value, "test"}}});
      ASSERT_EQ(found.size(), 1U) << name << '=' << value;
      EXPECT_TRUE(contains(found[0].describe(), fmt::format("{} is \"{}\" (from test)", name, value)));
      EXPECT_TRUE(variableViolations({{name, {found[0].repair, "test"}}}).empty()) << name;
    }
  }
  EXPECT_TRUE(variableViolations({{"TRITON_CACHE_AUTOTUNING", {"1", ""}}, {"TRITON_CACHE_DIR", {"/c", ""}}}).empty());
}

TEST(Determinism, DefaultsComplyAndNeverOverwrite) {
  const Environment defaults = missingDefaults({});
  Variables filled;
  for (const auto& [name, value] : defaults) filled[name] = value.text;
  EXPECT_EQ(filled, (Variables{{"NCCL_ALGO", "Ring"},
                               {"NVTE_ALLOW_NONDETERMINISTIC_ALGO", "0"},
                               {"CUBLAS_WORKSPACE_CONFIG", ":4096:8"},
                               {"NCCL_EP_HT_EM_AG_SCAN_MODE", "1"}}));
  EXPECT_TRUE(variableViolations(defaults).empty());
  EXPECT_TRUE(missingDefaults(defaults).empty());
  EXPECT_FALSE(missingDefaults({{"NCCL_ALGO", {"", ""}}}).contains("NCCL_ALGO"));
}

TEST(Determinism, EachRecipeRuleCatchesItsFaultAndPassesItsTwin) {
  const auto broken = [](const std::map<std::string_view, bool>& recipe) {
    std::string names;
    const auto lookUp = [&](std::string_view name) {
      return recipe.contains(name) ? std::optional(RecipeSwitch{recipe.at(name), "test"}) : std::nullopt;
    };
    for (const Violation& violation : recipeViolations(lookUp)) names += violation.name + '=' + violation.repair + ' ';
    return names;
  };
  EXPECT_EQ(broken({}), "");
  for (const std::string name : {"cross_entropy_loss_fusion", "tp_comm_overlap", "moe_router_aux_loss_fusion"}) {
    EXPECT_EQ(broken({{name, true}}), name + "=false ");
    EXPECT_EQ(broken({{name, false}}), "");
  }
  EXPECT_EQ(broken({{"moe_router_fusion", true}}), "moe_router_aux_loss_fusion=false ");
  EXPECT_EQ(broken({{"moe_router_fusion", true}, {"moe_router_aux_loss_fusion", false}}), "");
  EXPECT_EQ(broken({{"moe_router_fusion", false}, {"use_flash_attn", true}}), "");
}

TEST(Determinism, EnvAndRunRefuseWithEveryViolationAtOnce) {
  const Variables bad{{"NCCL_ALGO", "Tree"}, {"CUBLAS_WORKSPACE_CONFIG", ":0:0"}, {"MAMBA_DETERMINISTIC", "0"}};
  for (const char* arguments : {"env --deterministic", "run --deterministic -- echo started"}) {
    const Ended ended = run(arguments, bad);
    EXPECT_EQ(ended.exit, 1);
    EXPECT_EQ(ended.out, "");
    for (const auto& [name, value] : bad) EXPECT_TRUE(contains(ended.err, fmt::format("{} is \"{}\"", name, value)));
  }
  EXPECT_EQ(run("env --deterministic --json", bad).at("/violations/0/name"), "NCCL_ALGO");
  EXPECT_EQ(run("run -- echo started", bad).out, "started\n");
  EXPECT_EQ(
      run("run --deterministic -- printenv NCCL_ALGO CUBLAS_WORKSPACE_CONFIG", {{"CUBLAS_WORKSPACE_CONFIG", ":16:8"}})
          .out,
      "Ring\n:16:8\n");
}

TEST(Determinism, AConflictNamesTheScriptOrProfileThatCausedIt) {
  const TempFile script("export NCCL_ALGO=Ring,Tree\n");
  const std::string arguments = "env --deterministic --profile gcp-tcpxo --source " + script.path();
  EXPECT_TRUE(contains(run(arguments).err, "\"Ring,Tree\" (from script " + script.path()));
  EXPECT_EQ(run(arguments, {{"NCCL_ALGO", "Ring"}}).exit, 0);
  const TempFile profile("env: {NVTE_ALLOW_NONDETERMINISTIC_ALGO: 1}\n");
  EXPECT_TRUE(contains(run("env --deterministic --profile " + profile.path()).err, "(from profile " + profile.path()));
}

TEST(Determinism, ThePageListsEveryRule) {
  const std::string page = sourceFile("docs/determinism.md");
  EXPECT_TRUE(contains(page, "## The rules, version " + std::to_string(kDeterminismVersion) + '\n'));
  for (const VariableRule& rule : variableRules()) {
    const std::string fill = rule.fill.empty() ? "left unset" : '`' + std::string(rule.fill) + '`';
    EXPECT_TRUE(
        contains(page, "\n| `" + std::string(rule.name) + "` | " + fill + " | " + std::string(rule.accepted) + " |"));
  }
  for (const RecipeRule& rule : recipeRules()) EXPECT_TRUE(contains(page, "\n| `" + std::string(rule.name) + "` |"));
  EXPECT_EQ(occurrences(page, "\n| `"), std::ssize(variableRules()) + std::ssize(recipeRules()));
}

}  // namespace
}  // namespace crossdock::tools
