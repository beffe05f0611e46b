#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <initializer_list>
#include <nlohmann/json.hpp>
#include <optional>
#include <string_view>
#include <utility>

#include "ops/input/text_file.hpp"
#include "ops/text.hpp"
#include "ops/workload/model.hpp"

namespace crossdock::ops {
namespace {

using Json = nlohmann::json;

/// Python writes Infinity and NaN, which JSON lacks, into some configs. They become null.
std::string withoutNonFinite(std::string_view text) {
  std::string result;
  bool inString = false;
  for (std::size_t at = 0; at < text.size(); ++at) {
    std::string_view piece = text.substr(at, inString && text[at] == '\\' ? 2 : 1);
    at += piece.size() - 1;
    if (piece == "\"") inString = !inString;
    for (const std::string_view word : {"-Infinity", "Infinity", "NaN"}) {
      if (inString || !text.substr(at).starts_with(word)) continue;
      at += word.size() - 1;
      piece = "null";
      break;
    }
    result += piece;
  }
  return result;
}

Json parseFile(const std::string& path) {
  const auto limitDepth = [&](int depth, Json::parse_event_t, const Json&) {
    if (depth > kMaxConfigDepth) rejectInput(fmt::format("{} nests deeper than {} levels", path, kMaxConfigDepth));
    return true;
  };
  try {
    return Json::parse(withoutNonFinite(readTextFile(path, kMaxConfigBytes)), limitDepth, true,
                       /*ignore_comments=*/true);
  } catch (const Json::exception& error) {
    // The library's message starts with its own error number, and may end with a long quotation.
    std::string_view cause = error.what();
    cause.remove_prefix(cause.find(' ') + 1);
    rejectInput(fmt::format("{} is not JSON: {}", path, cause.substr(0, std::min(cause.find("; last read"), 200UL))));
  }
}

/// The language model's part of a config. A key that is null counts as absent.
class Config {
 public:
  explicit Config(std::string path) : path_(std::move(path)), root_(parseFile(path_)), fields_(&root_) {
    if (!root_.is_object()) rejectInput(fmt::format("{} is not a JSON object, as a model's config.json is", path_));
    if (const Json* nested = find("text_config"); nested != nullptr && nested->is_object()) fields_ = nested;
  }
  Config(const Config&) = delete;
  Config& operator=(const Config&) = delete;

  /// The value of whichever of `keys` are present, which must agree.
  [[nodiscard]] std::optional<int> count(std::initializer_list<const char*> keys, int most) const {
    std::optional<int> result;
    const char* source = nullptr;
    for (const char* key : keys) {
      const auto value = number(key, most);
      if (!value) continue;
      const auto whole = static_cast<int>(*value);
      if (whole != *value) reject(key, "a whole number");
      if (result && whole != *result) reject(key, fmt::format("{}, as \"{}\" does", *result, source));
      result = whole;
      source = key;
    }
    return result;
  }

  [[nodiscard]] int required(std::initializer_list<const char*> keys, int most) const {
    if (const auto value = count(keys, most)) return *value;
    const std::vector<std::string> names(keys.begin(), keys.end());
    rejectInput(fmt::format("{} has no {}; give a Mixture-of-Experts model, or use --hidden, --experts and --topk",
                            path_, joined(names, " or ")));
  }

  /// 0 for anything but one small count, since an exchange has no need of it and some models give a list.
  [[nodiscard]] int countIfAny(const char* key) const {
    const Json* value = find(key);
    const auto whole =
        value == nullptr ? std::nullopt : parseInteger(value->is_string() ? value->get<std::string>() : value->dump());
    return whole && *whole > 0 && *whole <= kMaxHidden ? static_cast<int>(*whole) : 0;
  }

  [[nodiscard]] std::optional<double> number(const char* key, int most) const {
    const Json* value = find(key);
    if (value == nullptr) return std::nullopt;
    const auto result = parseReal(value->is_string() ? value->get<std::string>() : value->dump());
    if (!result || *result <= 0 || *result > most) reject(key, fmt::format("a number above 0 and at most {}", most));
    return result;
  }

  [[nodiscard]] std::optional<bool> truth(const char* key) const {
    const Json* value = find(key);
    if (value == nullptr) return std::nullopt;
    if (!value->is_boolean()) reject(key, "true or false");
    return value->get<bool>();
  }

  [[nodiscard]] std::optional<std::string> word(const char* key) const {
    const Json* value = find(key);
    if (value == nullptr) return std::nullopt;
    if (!value->is_string()) reject(key, "a string");
    return folded(value->get<std::string>());
  }

  [[noreturn]] void reject(const char* key, std::string_view wanted) const {
    const Json& value = *find(key);
    rejectInput(fmt::format("{}: \"{}\" is {}; give {}", path_, key,
                            inQuotes(value.is_string() ? value.get<std::string>() : value.dump()), wanted));
  }

 private:
  [[nodiscard]] const Json* find(const char* key) const {
    const auto match = fields_->find(key);
    return match == fields_->end() || match->is_null() ? nullptr : &*match;
  }

  std::string path_;
  Json root_;
  const Json* fields_;
};

/// What a family of models does where its configs are silent.
RoutingRule familyRule(std::string_view type) {
  if (type.starts_with("deepseekv4")) return {.scoring = Scoring::kSqrtSoftplus, .bias = true};
  for (const std::string_view family : {"deepseekv3", "kimik2", "glm4moe", "glm4vmoe", "glmmoe"}) {
    if (type.starts_with(family)) return {.scoring = Scoring::kSigmoid, .bias = true};
  }
  return {.renormalise = type != "olmoe" && type != "qwen2moe"};
}

RoutingRule readRule(const Config& config) {
  constexpr int kMaxScale = 1000;
  RoutingRule rule = familyRule(config.word("model_type").value_or(""));
  if (const auto scoring = config.word("scoring_func")) {
    constexpr std::array<std::string_view, 3> kNames{"softmax", "sigmoid", "sqrtsoftplus"};
    const auto* match = std::find(kNames.begin(), kNames.end(), *scoring);
    if (match == kNames.end()) config.reject("scoring_func", "softmax, sigmoid or sqrtsoftplus");
    rule.scoring = static_cast<Scoring>(match - kNames.begin());
  }
  const auto method = config.word("topk_method");
  if (method) rule.bias = method == "noauxtc";
  if (method != "greedy") {
    rule.groups = config.count({"n_group"}, kMaxExperts).value_or(1);
    rule.chosenGroups = config.count({"topk_group"}, kMaxExperts).value_or(rule.groups);
  }
  rule.renormalise = config.truth("norm_topk_prob").value_or(rule.renormalise);
  rule.scale = config.number("routed_scaling_factor", kMaxScale).value_or(1);
  return rule;
}

}  // namespace

Model readModelConfig(const std::string& path) {
  const Config config(path);
  Model model{.name = path};
  model.experts = config.required({"num_experts", "n_routed_experts", "num_local_experts"}, kMaxExperts);
  model.topk = config.required({"num_experts_per_tok", "experts_per_token"}, std::min(kMaxTopk, model.experts));
  model.hidden = config.required({"hidden_size"}, kMaxHidden);
  model.rule = readRule(config);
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

}  // namespace crossdock::ops
