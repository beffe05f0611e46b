#include "common/determinism/rules.hpp"

#include <fmt/core.h>

#include <array>

#include "common/text.hpp"

namespace crossdock::tools {
namespace {

bool isOrderedAlgorithms(std::string_view value, const Environment& /*environment*/) {
  bool any = false;
  for (const std::string& element : splitList(value, ',')) {
    const std::string_view name = trimmed(element);
    if (name.empty()) continue;
    if (name != "Ring" && name != "CollnetDirect" && name != "CollnetChain" && name != "^NVLS") return false;
    any = true;
  }
  return any;
}

bool isZero(std::string_view value, const Environment& /*environment*/) { return value == "0"; }
bool isOne(std::string_view value, const Environment& /*environment*/) { return value == "1"; }

bool isFixedWorkspace(std::string_view value, const Environment& /*environment*/) {
  return value == ":4096:8" || value == ":16:8";
}

/// These kernels read only the first character, and follow PyTorch's setting if there is none.
bool isOnOrEmpty(std::string_view value, const Environment& /*environment*/) {
  return value.empty() || value.starts_with('1');
}

bool isOffOrCached(std::string_view value, const Environment& environment) {
  const Given* directory = findVariable(environment, "TRITON_CACHE_DIR");
  return value == "0" || (value == "1" && directory != nullptr && !directory->text.empty());
}

constexpr std::array kVariableRules{
    VariableRule{"NCCL_ALGO", "Ring", "Ring", "a comma-separated list of Ring, CollnetDirect, CollnetChain and ^NVLS",
                 isOrderedAlgorithms, "only some of NCCL's algorithms reduce in a fixed order"},
    VariableRule{"NVTE_ALLOW_NONDETERMINISTIC_ALGO", "0", "0", "0", isZero,
                 "Transformer Engine may pick kernels that sum in any order"},
    VariableRule{"CUBLAS_WORKSPACE_CONFIG", ":4096:8", ":4096:8", ":4096:8 or :16:8", isFixedWorkspace,
                 "cuBLAS repeats its results across streams only with a fixed workspace"},
    VariableRule{"NCCL_EP_HT_EM_AG_SCAN_MODE", "1", "1", "1", isOne,
                 "NCCL EP otherwise hands out expert slots by an atomic counter, which reorders gradient sums"},
    VariableRule{"MAMBA_DETERMINISTIC", "", "1", "nothing, or a value that starts with 1", isOnOrEmpty,
                 "Mamba's kernels otherwise sum with atomics"},
    VariableRule{"CAUSAL_CONV1D_DETERMINISTIC", "", "1", "nothing, or a value that starts with 1", isOnOrEmpty,
                 "the causal convolution's kernels otherwise sum with atomics"},
    VariableRule{"TRITON_CACHE_AUTOTUNING", "", "0", "0, or 1 with TRITON_CACHE_DIR set", isOffOrCached,
                 "runs share Triton's choice of kernels only through a cache directory"},
};

constexpr std::array kRecipeRules{
    RecipeRule{"cross_entropy_loss_fusion", "", "the fused cross-entropy does not repeat its results"},
    RecipeRule{"tp_comm_overlap", "", "overlapped tensor-parallel collectives do not reduce in a fixed order"},
    RecipeRule{"moe_router_aux_loss_fusion", "moe_router_fusion",
               "the fused auxiliary loss does not repeat its results"},
};

}  // namespace

std::span<const VariableRule> variableRules() { return kVariableRules; }
std::span<const RecipeRule> recipeRules() { return kRecipeRules; }

std::string Violation::describe() const {
  return fmt::format("{} is {} (from {}): {}; set it to {}{}", name, inQuotes(value), origin, reason, repair,
                     accepted == repair ? "" : " (accepted: " + accepted + ")");
}

std::vector<Violation> variableViolations(const Environment& environment) {
  std::vector<Violation> violations;
  for (const VariableRule& rule : kVariableRules) {
    const Given* value = findVariable(environment, rule.name);
    if (value == nullptr || rule.accepts(value->text, environment)) continue;
    violations.push_back({std::string(rule.name), printable(rule.name, value->text), value->origin,
                          std::string(rule.reason), std::string(rule.accepted), std::string(rule.repair)});
  }
  return violations;
}

Environment missingDefaults(const Environment& environment) {
  Environment defaults;
  for (const VariableRule& rule : kVariableRules) {
    if (rule.fill.empty() || environment.contains(rule.name)) continue;
    defaults.emplace(rule.name,
                     Given{std::string(rule.fill), fmt::format("determinism rules, version {}", kDeterminismVersion)});
  }
  return defaults;
}

std::vector<Violation> recipeViolations(
    const std::function<std::optional<RecipeSwitch>(std::string_view name)>& lookUp) {
  std::vector<Violation> violations;
  for (const RecipeRule& rule : kRecipeRules) {
    std::optional<RecipeSwitch> option = lookUp(rule.name);
    if (!option && !rule.follows.empty()) {
      option = lookUp(rule.follows);
      if (option) option->origin = fmt::format("{}, which it follows when unset, in {}", rule.follows, option->origin);
    }
    if (option && option->on) {
      violations.push_back(
          {std::string(rule.name), "true", option->origin, std::string(rule.reason), "false", "false"});
    }
  }
  return violations;
}

std::string describeViolations(std::span<const Violation> violations) {
  std::string text = fmt::format(
      "{} of the determinism rules, version {}:", counted(std::ssize(violations), "violation"), kDeterminismVersion);
  for (const Violation& violation : violations) text += "\n  " + violation.describe();
  return text;
}

}  // namespace crossdock::tools
