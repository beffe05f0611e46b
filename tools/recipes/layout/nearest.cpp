#include "recipes/layout/rules.hpp"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <set>
#include <tuple>

namespace crossdock::tools {
namespace {

using enum LayoutField;

constexpr std::size_t kMostSuggestions = 6;
constexpr int kMostChanges = 7;
constexpr int kMostTrials = 300'000;

std::vector<std::int64_t> divisorsOf(std::int64_t number) {
  std::vector<std::int64_t> divisors;
  for (std::int64_t small = 1; small * small <= number; ++small) {
    if (number % small != 0) continue;
    divisors.push_back(small);
    if (small * small != number) divisors.push_back(number / small);
  }
  return divisors;
}

/// The `count` multiples of `step` on either side of `number`.
std::vector<std::int64_t> multiplesAround(std::int64_t number, std::int64_t step, std::int64_t count) {
  std::vector<std::int64_t> multiples;
  for (std::int64_t factor = std::max<std::int64_t>(1, number / step - count + 1); factor <= number / step + count;
       ++factor) {
    multiples.push_back(factor * step);
  }
  return multiples;
}

/// Whole nodes that both grids fill.
std::vector<std::int64_t> worldsNear(const Sizes& s) {
  std::int64_t step = 1;
  for (const std::int64_t part : {s[kTp] * s[kPp] * s[kCp], s[kEtp] * s[kEp] * s[kPp], s[kGpusPerNode]}) {
    if (part > kMaxParallelSize || step > kMaxParallelSize) return {};
    if (part > 0) step = std::lcm(step, part);
  }
  return multiplesAround(s[kWorld], step, 4);
}

std::vector<std::int64_t> candidates(const Sizes& s, LayoutField field) {
  if (field == kSequenceParallel) return {1};
  if (field == kWorld) return worldsNear(s);
  if (field == kGbs) return multiplesAround(s[kGbs], s[kMbs] * s.dp(), 1);
  if (field == kMbs) return divisorsOf(s[kGbs] % s.dp() == 0 ? s[kGbs] / s.dp() : 0);
  if (field == kRanksPerDomain) return divisorsOf(std::min(s[kEp] * s[kEtp], kMaxParallelSize));
  if (field != kVp && s[kWorld] > 0) return divisorsOf(s[kWorld]);
  if (field == kEp && s[kExperts] > 0) return divisorsOf(s[kExperts]);
  std::vector<std::int64_t> near = multiplesAround(s[field], 1, 64);
  if (near.front() > 1) near.push_back(1);
  return near;
}

/// One of the fields of the first broken rule has to change, so only those are tried, and so on from there.
class Search {
 public:
  std::set<LayoutChanges> run(const Sizes& sizes) {
    for (int changes = 1; changes <= kMostChanges && found_.empty(); ++changes) mend(sizes, changes);
    return found_;
  }

 private:
  void mend(const Sizes& sizes, int changesLeft) {
    if (++trials_ > kMostTrials) return;
    const auto rules = layoutRules();
    const auto broken = std::ranges::find_if(rules, [&](const LayoutRule& r) { return r.isBrokenBy(sizes); });
    if (broken == rules.end()) found_.insert(changes_);
    if (broken == rules.end() || changesLeft == 0) return;
    for (const LayoutField field : broken->remedies) {
      if (changes_.contains(field) || (field == kVp && sizes[kVp] == 0)) continue;
      for (const std::int64_t number : candidates(sizes, field)) {
        if (number == sizes[field] || (number > kMaxParallelSize && field != kGbs)) continue;
        Sizes changed = sizes;
        changed.set(field, number);
        changes_[field] = number;
        mend(changed, changesLeft - 1);
      }
      changes_.erase(field);
    }
  }

  LayoutChanges changes_;
  std::set<LayoutChanges> found_;
  int trials_ = 0;
};

}  // namespace

std::vector<LayoutChanges> nearestLayouts(const Sizes& sizes) {
  if (checkLayout(sizes).broken.empty()) return {};

  std::vector<std::tuple<bool, double, LayoutChanges>> ranked;
  for (const LayoutChanges& changes : Search().run(sizes)) {
    double distance = 0;
    for (const auto& [field, number] : changes) {
      distance += std::abs(std::log2(static_cast<double>(number) / std::max(1.0, static_cast<double>(sizes[field]))));
    }
    ranked.emplace_back(changes.contains(kWorld) || changes.contains(kGbs), distance, changes);
  }
  std::ranges::sort(ranked);

  // Two of a kind show which way a size can go; more would crowd out the other remedies.
  std::map<std::vector<LayoutField>, int> shown;
  std::vector<LayoutChanges> nearest;
  for (const auto& [changesJob, distance, changes] : ranked) {
    std::vector<LayoutField> kind;
    for (const auto& [field, number] : changes) kind.push_back(field);
    if (++shown[kind] <= 2 && nearest.size() < kMostSuggestions) nearest.push_back(changes);
  }
  return nearest;
}

}  // namespace crossdock::tools
