#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>

namespace crossdock::tools {

inline constexpr int kMaxHidden = 1 << 20;
inline constexpr int kMaxExperts = 1 << 16;
inline constexpr int kMaxTopk = 1 << 10;

enum class Scoring : std::uint8_t { kSoftmax, kSigmoid, kSqrtSoftplus };

/// How a model turns a token's logits into experts and weights.
struct RoutingRule {
  Scoring scoring = Scoring::kSoftmax;
  bool bias = false;  ///< A bias per expert sways the choice, but not the weights.
  int groups = 1;     ///< Equal, consecutive groups of experts, of which a token uses only the best `chosenGroups`.
  int chosenGroups = 1;
  bool renormalise = true;  ///< The chosen scores are divided by their sum, and then multiplied by `scale`.
  double scale = 1;

  /// Whether the groups divide `experts` and leave enough of them to choose from.
  [[nodiscard]] bool fits(int experts, int topk) const {
    return experts % groups == 0 && chosenGroups <= groups && topk <= experts / groups * chosenGroups;
  }
  [[nodiscard]] std::string describe() const;

  friend bool operator==(const RoutingRule&, const RoutingRule&) = default;
};

struct Model {
  std::string name;
  int hidden = 0;
  int experts = 0;
  int topk = 0;
  RoutingRule rule{};
  /// These three are 0 if the model does not say. They matter to layouts, not to an exchange.
  int layers = 0;
  int heads = 0;
  int denseLayers = 0;  ///< Those of the layers that have no experts.
  /// What had to be assumed about the router, in words.
  std::string assumption{};
};

[[nodiscard]] std::span<const Model> modelPresets();
/// The preset that a repository's name, such as "Qwen/Qwen3-30B-A3B-Base", stands for. Touches no file.
[[nodiscard]] std::optional<Model> presetNamed(std::string_view name);

/// A preset, a Hugging Face config.json, or a folder that holds one. Throws kInvalidArgument.
/// A preset's name may have any case and punctuation, an owner before it and a variant after it, or be cut short.
[[nodiscard]] Model findModel(const std::string& nameOrPath);

[[nodiscard]] Model readModelConfig(const std::string& path);

}  // namespace crossdock::tools
