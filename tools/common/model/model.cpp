#include "common/model/model.hpp"

#include <fmt/core.h>

#include <array>
#include <filesystem>
#include <string_view>
#include <vector>

#include "common/text.hpp"

namespace crossdock::tools {
namespace {

constexpr RoutingRule biasedSigmoid(double scale, int groups = 1, int chosenGroups = 1) {
  return {.scoring = Scoring::kSigmoid, .bias = true, .groups = groups, .chosenGroups = chosenGroups, .scale = scale};
}

/// The folded name without its owner, and without words that leave the shape as it is.
std::string presetKey(std::string_view name) {
  for (const std::string_view separator : {"/", "--"}) {
    if (const std::size_t at = name.rfind(separator); at != std::string_view::npos) {
      name.remove_prefix(at + separator.size());
    }
  }
  std::string key = folded(name);
  for (const std::string_view variant :
       {"instruct", "thinking", "chat", "base", "fp8", "bf16", "v01", "2507", "0924", "0125"}) {
    if (const std::size_t at = key.find(variant); at != std::string::npos) key.erase(at);
  }
  for (const std::string_view release : {"granite30", "granite31", "granite3x"}) {
    if (key.starts_with(release)) key.replace(0, release.size(), "granite");
  }
  return key;
}

}  // namespace

std::string RoutingRule::describe() const {
  constexpr std::array kNames{"softmax", "sigmoid", "sqrtsoftplus"};
  std::string text = kNames.at(static_cast<std::size_t>(scoring));
  if (bias) text += ", bias";
  if (groups > 1) text += fmt::format(", {} of {} groups", chosenGroups, groups);
  if (renormalise) text += ", renormalised";
  if (scale != 1) text += fmt::format(", times {}", scale);
  return text;
}

std::span<const Model> modelPresets() {
  // A softmax over the chosen logits, as in gpt-oss and Granite, is a renormalised softmax.
  static const std::vector<Model> presets{
      {"Qwen3-30B-A3B", 2048, 128, 8, {}, 48, 32},
      {"Qwen3-235B-A22B", 4096, 128, 8, {}, 94, 64},
      {"DeepSeek-V3", 7168, 256, 8, biasedSigmoid(2.5, 8, 4), 61, 128, 3},
      {"DeepSeek-V4-Flash", 4096, 256, 6, {.scoring = Scoring::kSqrtSoftplus, .bias = true, .scale = 1.5}, 43, 64},
      {"Mixtral-8x7B", 4096, 8, 2, {}, 32, 32},
      {"gpt-oss-20b", 2880, 32, 4, {}, 24, 64},
      {"gpt-oss-120b", 2880, 128, 4, {}, 36, 64},
      {"Kimi-K2", 7168, 384, 8, biasedSigmoid(2.827), 61, 64, 1},
      {"GLM-4.5", 5120, 160, 8, biasedSigmoid(2.5), 92, 96, 3},
      {"GLM-4.5-Air", 4096, 128, 8, biasedSigmoid(1), 46, 96, 1},
      {"OLMoE-1B-7B", 2048, 64, 8, {.renormalise = false}, 16, 16},
      {"Granite-1B-A400M", 1024, 32, 8, {}, 24, 16},
      {"Granite-3B-A800M", 1536, 40, 8, {}, 32, 24},
  };
  return presets;
}

std::optional<Model> presetNamed(std::string_view name) {
  for (const Model& preset : modelPresets()) {
    if (folded(preset.name) == presetKey(name)) return preset;
  }
  return std::nullopt;
}

Model findModel(const std::string& nameOrPath) {
  namespace fs = std::filesystem;
  std::error_code ignored;
  const fs::path inside = fs::path(nameOrPath) / "config.json";
  const bool folder = fs::is_directory(nameOrPath, ignored);
  if (folder && fs::exists(inside, ignored)) return readModelConfig(inside);
  if (!folder && (fs::exists(nameOrPath, ignored) || nameOrPath.ends_with(".json"))) return readModelConfig(nameOrPath);

  // A mistyped path must not pass for the preset that its last part resembles.
  const bool isPath = nameOrPath.find_first_of("/.~") == 0 || nameOrPath.find('/') != nameOrPath.rfind('/');
  const std::string key = isPath ? "" : presetKey(nameOrPath);
  std::vector<std::string> all;
  std::vector<std::string> begun;
  const Model* match = nullptr;
  for (const Model& preset : modelPresets()) {
    if (folded(preset.name) == key) return preset;
    if (!key.empty() && folded(preset.name).starts_with(key)) {
      begun.push_back(preset.name);
      match = &preset;
    }
    all.push_back(preset.name);
  }
  if (begun.size() == 1) return *match;
  if (!begun.empty()) {
    rejectInput(fmt::format("--model {} could be {}; say which", inQuotes(nameOrPath), joined(begun, " or ")));
  }
  rejectInput(fmt::format("--model {} is {}; give a config.json, a folder with one, or one of {}", inQuotes(nameOrPath),
                          folder ? "a folder without a config.json" : "neither a file nor a preset",
                          joined(all, ", ")));
}

}  // namespace crossdock::tools
