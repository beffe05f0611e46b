#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "common/model/model.hpp"
#include "measure/workload/random.hpp"
#include "measure/workload/routing_file.hpp"

namespace crossdock::tools {

/// Where routing comes from.
struct Routing {
  std::optional<RoutingRule> rule{};  ///< Without a model, experts are drawn directly and weights lie in [0.1, 1).
  bool skewed = false;
  std::shared_ptr<const RoutingFile> file{};
};

struct Choice {
  std::vector<std::int32_t> ids;
  std::vector<float> weights;
};

/// A model's choice for one token, best expert first. `bias` is empty or like `logits`; the rule must fit.
[[nodiscard]] Choice applyRule(const RoutingRule& rule, std::span<const double> logits, std::span<const double> bias,
                               int topk);

/// Chooses each token's experts, from nothing but the seed and the token's number.
class Router {
 public:
  /// Loads must have at least `topk` experts in use, and a trace `topk` slots.
  Router(Routing routing, int experts, int topk, std::uint64_t seed);

  [[nodiscard]] Choice choose(std::uint64_t token) const;

 private:
  [[nodiscard]] std::vector<double> drawLogits(Random& random) const;
  [[nodiscard]] std::vector<std::int32_t> drawEvenly(Random& random) const;
  [[nodiscard]] std::vector<std::int32_t> drawByShares(Random& random) const;
  [[nodiscard]] std::vector<float> drawWeights(Random& random) const;

  Routing routing_;
  int experts_;
  int topk_;
  std::uint64_t seed_;
  std::vector<double> bias_;
  std::vector<double> logitOffsets_;
  std::vector<std::uint32_t> shares_;  ///< Per expert: its chance of being chosen, in fixed point. They sum to topk.
};

}  // namespace crossdock::tools
