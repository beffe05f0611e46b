#include "measure/workload/router.hpp"

#include <algorithm>
#include <cmath>
#include <functional>
#include <limits>
#include <numeric>
#include <utility>

namespace crossdock::tools {
namespace {

constexpr std::uint32_t kCertain = 1 << 30;

/// The indices of the `count` largest values, largest first; the lower index wins a tie.
std::vector<std::int32_t> largest(std::span<const double> values, int count) {
  std::vector<std::int32_t> order(values.size());
  std::iota(order.begin(), order.end(), 0);
  std::partial_sort(order.begin(), order.begin() + count, order.end(),
                    [&](int a, int b) { return values[a] != values[b] ? values[a] > values[b] : a < b; });
  order.resize(count);
  return order;
}

std::vector<double> scoresOf(Scoring scoring, std::span<const double> logits) {
  std::vector<double> scores(logits.size());
  std::transform(logits.begin(), logits.end(), scores.begin(), portableExp);
  const double total = std::accumulate(scores.begin(), scores.end(), 0.0);
  for (double& score : scores) {
    if (scoring == Scoring::kSqrtSoftplus) {
      score = std::sqrt(std::max(portableLog(1 + score), 0.0));
    } else {
      score /= scoring == Scoring::kSoftmax ? total : 1 + score;
    }
  }
  return scores;
}

/// A group counts for the sum of its best topk / chosenGroups experts.
void keepBestGroups(const RoutingRule& rule, int topk, std::vector<double>& merits) {
  const std::size_t size = merits.size() / rule.groups;
  const auto membersOf = [&](std::size_t group) { return std::span(merits).subspan(group * size, size); };
  std::vector<double> groupMerits(rule.groups);
  for (std::size_t group = 0; group < groupMerits.size(); ++group) {
    for (const int member : largest(membersOf(group), std::max(topk / rule.chosenGroups, 1))) {
      groupMerits[group] += membersOf(group)[member];
    }
  }
  const std::vector<std::int32_t> order = largest(groupMerits, rule.groups);
  for (int place = rule.chosenGroups; place < rule.groups; ++place) {
    std::fill_n(membersOf(order[place]).begin(), size, -std::numeric_limits<double>::infinity());
  }
}

/// Chances in proportion to `loads`, except that no token can choose an expert twice: the excess goes to the rest.
std::vector<std::uint32_t> sharesOf(const std::vector<double>& loads, int topk) {
  std::vector<std::int32_t> order = largest(loads, static_cast<int>(loads.size()));
  while (loads[order.back()] == 0) order.pop_back();
  std::vector<double> loadFrom(order.size() + 1);
  for (std::size_t i = order.size(); i-- > 0;) loadFrom[i] = loadFrom[i + 1] + loads[order[i]];

  std::vector<std::uint32_t> shares(loads.size());
  std::int64_t left = std::int64_t{kCertain} * topk;
  for (std::size_t i = 0; i < order.size(); ++i) {
    const auto fair = static_cast<std::int64_t>(static_cast<double>(left) * (loads[order[i]] / loadFrom[i]));
    // Rounding must never leave more than the remaining experts can take.
    const std::int64_t least = left - std::int64_t{kCertain} * static_cast<std::int64_t>(order.size() - i - 1);
    shares[order[i]] = static_cast<std::uint32_t>(std::min<std::int64_t>(std::max(fair, least), kCertain));
    left -= shares[order[i]];
  }
  return shares;
}

double drawNormal(Random& random) { return normalTable()[random.next() >> 48]; }

}  // namespace

Choice applyRule(const RoutingRule& rule, std::span<const double> logits, std::span<const double> bias, int topk) {
  const std::vector<double> scores = scoresOf(rule.scoring, logits);
  std::vector<double> merits = scores;
  for (std::size_t expert = 0; expert < bias.size(); ++expert) merits[expert] += bias[expert];
  if (rule.chosenGroups < rule.groups) keepBestGroups(rule, topk, merits);

  Choice choice{largest(merits, topk), {}};
  double chosen = 0;
  for (const int expert : choice.ids) chosen += scores[expert];
  const double factor = rule.renormalise ? rule.scale / chosen : rule.scale;
  for (const int expert : choice.ids) choice.weights.push_back(static_cast<float>(scores[expert] * factor));
  return choice;
}

Router::Router(Routing routing, int experts, int topk, std::uint64_t seed)
    : routing_(std::move(routing)), experts_(experts), topk_(topk), seed_(seed), logitOffsets_(experts) {
  if (routing_.rule && routing_.rule->bias) {
    // Enough to change some choices while the loads stay nearly even, as a trained bias leaves them.
    constexpr double kBiasSpread = 0.004;
    Random random(seed, Stream::kBias);
    for (int expert = 0; expert < experts; ++expert) bias_.push_back(kBiasSpread * drawNormal(random));
  }
  if (routing_.file) {
    if (!routing_.file->isTrace()) shares_ = sharesOf(routing_.file->loads, topk);
  } else if (routing_.skewed && routing_.rule) {
    for (int expert = 0; expert < experts; ++expert) logitOffsets_[expert] = -0.3 * portableLog(expert + 1);
  } else if (routing_.skewed) {
    std::vector<double> loads(experts);
    for (int expert = 0; expert < experts; ++expert) loads[expert] = 1 / std::sqrt(expert + 1);
    shares_ = sharesOf(loads, topk);
  }
}

Choice Router::choose(std::uint64_t token) const {
  Random random(seed_, Stream::kRouting, token);
  if (const RoutingFile* file = routing_.file.get(); file != nullptr && file->isTrace()) {
    const auto first = static_cast<std::ptrdiff_t>(token % file->rows * topk_);
    const auto slots = [&](const auto& all) { return std::vector(all.begin() + first, all.begin() + first + topk_); };
    return {slots(file->ids), file->weights.empty() ? drawWeights(random) : slots(file->weights)};
  }
  if (shares_.empty() && routing_.rule) return applyRule(*routing_.rule, drawLogits(random), bias_, topk_);
  return {shares_.empty() ? drawEvenly(random) : drawByShares(random), drawWeights(random)};
}

std::vector<double> Router::drawLogits(Random& random) const {
  std::vector<double> logits = logitOffsets_;
  for (double& logit : logits) logit += drawNormal(random);
  return logits;
}

std::vector<std::int32_t> Router::drawEvenly(Random& random) const {
  std::vector<std::int32_t> ids;
  while (std::ssize(ids) < topk_) {
    const auto expert = static_cast<std::int32_t>(random.below(experts_));
    if (std::find(ids.begin(), ids.end(), expert) == ids.end()) ids.push_back(expert);
  }
  return ids;
}

/// Systematic sampling: the shares lie end to end in random order under a comb of topk teeth. Unlike drawing one expert
/// after another, this keeps the busiest experts' true share.
std::vector<std::int32_t> Router::drawByShares(Random& random) const {
  std::vector<std::int32_t> order(shares_.size());
  std::iota(order.begin(), order.end(), 0);
  std::vector<std::int32_t> ids;
  std::int64_t toTooth = random.below(kCertain);
  for (std::uint32_t i = 0; i < order.size(); ++i) {
    std::swap(order[i], order[i + random.below(order.size() - i)]);
    toTooth -= shares_[order[i]];
    if (toTooth >= 0) continue;
    ids.push_back(order[i]);
    toTooth += kCertain;
  }
  return ids;
}

std::vector<float> Router::drawWeights(Random& random) const {
  if (routing_.rule) return applyRule(*routing_.rule, drawLogits(random), bias_, topk_).weights;
  std::vector<float> weights(topk_);
  for (float& weight : weights) weight = 0.1F + 0.9F * static_cast<float>(random.below(1 << 20)) * 0x1p-20F;
  return weights;
}

}  // namespace crossdock::tools
