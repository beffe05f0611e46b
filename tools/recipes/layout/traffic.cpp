#include "recipes/layout/traffic.hpp"

#include <algorithm>
#include <cmath>
#include <map>
#include <numeric>

namespace crossdock::tools {
namespace {

using enum LayoutField;

constexpr double kBytesPerElement = 2;
constexpr double kPassesPerStep = 4;

double real(std::int64_t number) { return static_cast<double>(number); }

double logChoose(std::int64_t n, std::int64_t k) {
  return k < 0 || k > n ? -HUGE_VAL
                        : std::lgamma(real(n + 1)) - std::lgamma(real(k + 1)) - std::lgamma(real(n - k + 1));
}

/// A token draws its groups evenly, and then distinct experts evenly from those.
class EvenRouting {
 public:
  explicit EvenRouting(const Sizes& s)
      : groups_(s[kChosenGroups] > 0 && s[kGroups] > 0 ? s[kGroups] : 1),
        chosen_(groups_ > 1 ? s[kChosenGroups] : 1),
        groupSize_(s[kExperts] / groups_),
        topk_(s[kTopk]) {}

  /// The chance that a token selects any of the experts from `first` up to `end`.
  double reaches(std::int64_t first, std::int64_t end) {
    // They are some whole groups, and a part of a group on either side.
    const std::int64_t head = std::min(end - first, (groupSize_ - first % groupSize_) % groupSize_);
    const auto [known, fresh] = chances_.try_emplace({head, end - first}, 0);
    if (fresh) known->second = 1 - misses(head, (end - first - head) / groupSize_, (end - first - head) % groupSize_);
    return known->second;
  }

 private:
  [[nodiscard]] double misses(std::int64_t head, std::int64_t whole, std::int64_t tail) const {
    const std::int64_t others = groups_ - whole - int{head > 0} - int{tail > 0};
    const std::int64_t pool = chosen_ * groupSize_;
    double chance = 0;
    for (std::int64_t withHead = 0; withHead <= int{head > 0}; ++withHead) {
      for (std::int64_t withTail = 0; withTail <= int{tail > 0}; ++withTail) {
        for (std::int64_t inside = 0; inside <= std::min(whole, chosen_); ++inside) {
          const std::int64_t exposed = withHead * head + inside * groupSize_ + withTail * tail;
          chance += std::exp(logChoose(whole, inside) + logChoose(others, chosen_ - inside - withHead - withTail) -
                             logChoose(groups_, chosen_) + logChoose(pool - exposed, topk_) - logChoose(pool, topk_));
        }
      }
    }
    return chance;
  }

  std::int64_t groups_;
  std::int64_t chosen_;
  std::int64_t groupSize_;
  std::int64_t topk_;
  std::map<std::pair<std::int64_t, std::int64_t>, double> chances_;
};

Destinations rowsPerToken(const Sizes& s, const Traffic& traffic) {
  const std::int64_t size = s[kEtp] * s[kEp];
  const std::int64_t perNode = traffic.gpusPerNode;
  // Dispatch groups lie on the nodes in a pattern that repeats.
  const std::int64_t period = perNode / std::gcd(perNode, size);
  const std::int64_t groups = s[kWorld] > 0 ? s[kWorld] / size : period;
  const double rowsPerRank = real(s[kTopk]) / real(s[kEp]);
  EvenRouting routing(s);
  Destinations rows{.ownRank = rowsPerRank};
  for (std::int64_t group = 0; group < std::min(groups, period); ++group) {
    const double share = real((groups - group + period - 1) / period) / real(groups);
    for (std::int64_t first = 0, end = 0; first < size; first = end) {
      end = std::min(size, first + perNode - (group * size + first) % perNode);
      const double here = real(end - first);
      const double elsewhere = share * (1 - here / real(size));
      rows.insideNode += share * (here - 1) / real(size) * here * rowsPerRank;
      rows.betweenNodes += elsewhere * here * rowsPerRank;
      rows.betweenNodesOnce += elsewhere * routing.reaches(first / s[kEtp] * traffic.expertsPerRank,
                                                           ((end - 1) / s[kEtp] + 1) * traffic.expertsPerRank);
    }
  }
  return rows;
}

}  // namespace

std::optional<Traffic> estimateTraffic(const Sizes& s) {
  if (s[kExperts] == 0 || s[kTopk] == 0 || s[kHidden] == 0 || s[kEtp] * s[kEp] > kMaxParallelSize) return std::nullopt;
  Traffic traffic{s[kExperts] / s[kEp], s[kGpusPerNode] > 0 ? s[kGpusPerNode] : kUsualGpusPerNode};
  const Destinations rows = traffic.rowsPerToken = rowsPerToken(s, traffic);
  if (s[kGbs] == 0 || s[kSequenceLength] == 0 || s[kLayers] == 0) return traffic;
  const double bytes = real(s[kGbs] * s[kSequenceLength]) *
                       real(std::max<std::int64_t>(0, s[kLayers] - s[kDenseLayers])) * real(s[kHidden]) *
                       kBytesPerElement * kPassesPerStep;
  traffic.bytesPerStep = {rows.ownRank * bytes, rows.insideNode * bytes, rows.betweenNodes * bytes,
                          rows.betweenNodesOnce * bytes};
  return traffic;
}

}  // namespace crossdock::tools
