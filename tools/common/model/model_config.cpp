#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <optional>
#include <string_view>

#include "common/document/document.hpp"
#include "common/input/environment.hpp"
#include "common/input/text_file.hpp"
#include "common/model/model.hpp"
#include "common/text.hpp"

namespace crossdock::tools {
namespace {

// The spellings of each setting, with spaces between.
constexpr std::string_view kExpertKeys = "num_experts n_routed_experts num_local_experts moe_num_experts";
constexpr std::string_view kTopkKeys =
    "num_experts_per_tok experts_per_token num_experts_per_token top_k_experts moe_topk moe_top_k moe_k";
constexpr std::string_view kScoringKeys = "scoring_func score_func score_function expert_selection_fn";
constexpr std::string_view kGroupKeys = "n_group num_expert_group";
constexpr std::string_view kNormKeys = "norm_topk_prob moe_renormalize";
constexpr std::string_view kScaleKeys =
    "routed_scaling_factor moe_routed_scaling_factor router_scaling_factor route_scale";

/// Architectures that route alike. A setting that they do not read keeps the value in `rule`.
struct Family {
  RoutingRule rule;
  bool readsNorm;
  bool readsScale;
  bool readsGroups;
  std::string_view types;
};

constexpr RoutingRule kBiasedSigmoid{.scoring = Scoring::kSigmoid, .bias = true};
constexpr std::array kRouterFamilies{
    Family{{},
           false,
           false,
           false,
           "aria gemma4 gpt_oss granitemoe granitemoe_swa granitemoehybrid granitemoeshared hunyuan_v1_moe minimax "
           "mixtral qwen3_5_moe qwen3_vl_moe"},
    Family{{.renormalise = false}, false, false, false, "jamba"},
    Family{{.renormalise = false}, true, false, false, "flex_olmo olmoe qwen2_moe qwen3_moe"},
    Family{{}, true, false, false, "lara_mini mellum qwen3_next qwen4_exp qwen4_moe"},
    Family{{.renormalise = false}, false, true, true, "deepseek_v2"},
    Family{{.bias = true}, false, false, false, "ernie4_5_moe"},
    Family{{.scoring = Scoring::kSigmoid}, true, false, false, "flint"},
    Family{kBiasedSigmoid, false, false, false, "minimax_m2"},
    Family{kBiasedSigmoid, false, true, false, "afmoe ergo hy_v3 laguna minimax_m3_vl"},
    Family{kBiasedSigmoid, true, true, false, "lfm2_moe"},
    Family{kBiasedSigmoid, true, true, true,
           "axk1 axk2 bailing_hybrid beam deepseek_v3 deepseek_v32 dots1 dots3_note exaone_moe glm4_moe glm4_moe_lite "
           "glm4v_moe glm_moe_dsa hy_v4 kimi_k2 kimi_linear mimo_v2_flash minicpm5_moe nemotron_h param2moe "
           "sarvam_mla sarvam_moe solar_open"},
    Family{{.scoring = Scoring::kSqrtSoftplus, .bias = true}, false, true, false, "deepseek_v4"},
};

const Family* familyOf(std::string_view type) {
  const std::string wanted = folded(type);
  for (const Family& family : kRouterFamilies) {
    for (const std::string& name : splitList(family.types, ' ')) {
      if (wanted == folded(name) || wanted == folded(name) + "text") return &family;
    }
  }
  return nullptr;
}

/// The language model's part of a config. A key that is null counts as absent.
class Config {
 public:
  explicit Config(const std::string& path)
      : root_(parsePythonsJson(readTextFile(path, kMaxJsonBytes), Place::of(path))), fields_(&root_) {
    if (!root_.isMap()) root_.reject("this is not a JSON object, as a model's config.json is");
    for (const char* section : {"thinker_config", "llm_config", "language_config", "text_config"}) {
      if (const Node* nested = fields_->find(section); nested != nullptr && nested->isMap()) fields_ = nested;
    }
  }
  Config(const Config&) = delete;
  Config& operator=(const Config&) = delete;

  /// Whichever of `keys` are present, which must agree. A list with the same value for every layer is that value.
  [[nodiscard]] const Node* find(std::string_view keys) const {
    const Node* found = nullptr;
    for (const std::string& key : splitList(keys, ' ')) {
      const Node* node = fields_->find(key);
      if (node == nullptr || node->isNull()) continue;
      const auto differs = [&](const Node& item) { return item.text() != node->children().front().text(); };
      if (node->isList() && !node->items().empty() && std::ranges::none_of(node->items(), differs))
        node = &node->items().front();
      if (found != nullptr && node->text() != found->text() &&
          (!parseReal(node->text()) || parseReal(node->text()) != parseReal(found->text()))) {
        node->rejectWanting(fmt::format("{}, as {} does", inQuotes(found->text()), inQuotes(found->key())));
      }
      found = node;
    }
    return found;
  }

  [[nodiscard]] int count(std::string_view keys, int most, std::optional<int> otherwise = std::nullopt) const {
    if (const Node* node = find(keys)) return static_cast<int>(node->integer(1, most));
    if (otherwise) return *otherwise;
    fields_->reject(
        fmt::format("the config has no {}; give a Mixture-of-Experts model, or use --hidden, --experts and --topk",
                    joined(splitList(keys, ' '), " or ")));
  }

  /// 0 for anything but one small count, since an exchange has no need of it.
  [[nodiscard]] int countIfAny(const char* key) const {
    const auto whole = parseInteger(word(key));
    return whole && *whole > 0 && *whole <= kMaxHidden ? static_cast<int>(*whole) : 0;
  }

  [[nodiscard]] std::string word(std::string_view keys) const {
    return find(keys) == nullptr ? "" : find(keys)->text();
  }
  [[nodiscard]] std::string type() const {
    const Node* outer = root_.find("model_type");
    return find("model_type") == nullptr && outer != nullptr ? outer->text() : word("model_type");
  }

 private:
  Node root_;
  const Node* fields_;
};

void readRouter(const Config& config, Model& model) {
  constexpr int kMaxScale = 1000;
  const Family* known = familyOf(config.type());
  const Family family = known != nullptr ? *known : Family{{}, true, true, true, ""};
  RoutingRule& rule = model.rule = family.rule;
  if (const Node* scoring = config.find(kScoringKeys)) {
    constexpr std::array<std::string_view, 3> kNames{"softmax", "sigmoid", "sqrtsoftplus"};
    const auto* match = std::find(kNames.begin(), kNames.end(), folded(scoring->text()));
    if (match == kNames.end()) scoring->rejectWanting("softmax, sigmoid or sqrtsoftplus");
    rule.scoring = static_cast<Scoring>(match - kNames.begin());
  }
  const std::string method = folded(config.word("topk_method"));
  if (!method.empty()) rule.bias = method == "noauxtc";
  if (const Node* bias = config.find("use_expert_bias")) rule.bias = bias->boolean();
  if (family.readsGroups && method != "greedy") {
    rule.groups = config.count(kGroupKeys, kMaxExperts, 1);
    rule.chosenGroups = config.count("topk_group", kMaxExperts, rule.groups);
  }
  const Node* norm = family.readsNorm ? config.find(kNormKeys) : nullptr;
  if (norm != nullptr) rule.renormalise = norm->boolean();
  const Node* scale = family.readsScale ? config.find(kScaleKeys) : nullptr;
  if (scale != nullptr) {
    rule.scale = parseReal(scale->text()).value_or(0);
    if (rule.scale <= 0 || rule.scale > kMaxScale)
      scale->rejectWanting(fmt::format("a number above 0 and at most {}", kMaxScale));
  }

  if (known == nullptr) {
    model.assumption = fmt::format("the router of model_type {} is not known, so it is assumed to be {}",
                                   inQuotes(config.type()), rule.describe());
  } else if (family.readsScale && (scale == nullptr || (family.readsNorm && norm == nullptr))) {
    model.assumption = "the config leaves out some of the router's settings, so it is assumed to be " + rule.describe();
  }
}

}  // namespace

Model readModelConfig(const std::string& path) {
  const Config config(path);
  Model model{.name = path};
  model.experts = config.count(kExpertKeys, kMaxExperts);
  model.topk = config.count(kTopkKeys, std::min(kMaxTopk, model.experts));
  // A latent MoE narrows its rows before it dispatches them.
  model.hidden =
      config.count(config.find("moe_latent_size") != nullptr ? "moe_latent_size" : "hidden_size", kMaxHidden);
  readRouter(config, model);
  model.layers = config.countIfAny("num_hidden_layers");
  model.heads = config.countIfAny("num_attention_heads");
  model.denseLayers = config.countIfAny("first_k_dense_replace");
  if (!model.rule.fits(model.experts, model.topk)) {
    rejectInput(
        fmt::format("{}: cannot choose {} of {} experts from {} of {} equal groups; check n_group and topk_group", path,
                    model.topk, model.experts, model.rule.chosenGroups, model.rule.groups));
  }
  return model;
}

}  // namespace crossdock::tools
