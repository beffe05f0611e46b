#include "measure/page/phases.hpp"

#include <algorithm>
#include <numeric>
#include <utility>
#include <vector>

#include "measure/page/charts.hpp"

namespace crossdock::tools {
namespace {

using Spent = Activity::Spent;

Spent totalOf(std::span<const Spent> phases) {
  Spent total;
  for (const Spent& each : phases) total = {total.seconds + each.seconds, total.waitSeconds + each.waitSeconds};
  return total;
}

std::vector<int> ranksWorthABar(const Activity& activity) {
  constexpr int kMostBars = 16;
  std::vector<int> ranks(activity.ranks());
  std::iota(ranks.begin(), ranks.end(), 0);
  if (ranks.size() <= kMostBars) return ranks;
  std::vector<double> work(ranks.size());
  for (const int rank : ranks) {
    for (const auto& call : activity.phases[rank]) work[rank] += totalOf(call).seconds - totalOf(call).waitSeconds;
  }
  std::stable_sort(ranks.begin(), ranks.end(), [&](int a, int b) { return work[a] > work[b]; });
  ranks.erase(ranks.begin() + kMostBars / 2, ranks.end() - kMostBars / 2);
  return ranks;
}

Html stackOf(std::span<const Spent> phases, double longest) {
  Html parts;
  for (std::size_t phase = 0; phase < phases.size(); ++phase) {
    const std::string_view name = Activity::kPhases[phase];
    const auto add = [&](double seconds, const char* state) {
      if (seconds <= 0) return;
      parts += html(R"(<i class="{} {}" style="width:{}%" title="{}: {} {}"></i>)", name, state,
                    100 * seconds / longest, name, formatSeconds(seconds), state);
    };
    add(phases[phase].seconds - phases[phase].waitSeconds, "working");
    add(phases[phase].waitSeconds, "waiting");
  }
  return html(R"(<div class="stack">{}</div>)", parts);
}

Html phaseBarsOf(const Activity& activity) {
  const std::vector<int> ranks = ranksWorthABar(activity);
  std::array<double, Activity::kCalls.size()> longest{};
  for (const int rank : ranks) {
    for (std::size_t call = 0; call < longest.size(); ++call) {
      longest[call] = std::max<double>(longest[call], totalOf(activity.phases[rank][call]).seconds);
    }
  }
  Html cells = html("<span></span><span>dispatch</span><span>combine</span><span></span>");
  for (std::size_t i = 0; i < ranks.size(); ++i) {
    const Activity::Phases& own = activity.phases[ranks[i]];
    if (const std::size_t hidden = activity.ranks() - ranks.size(); hidden > 0 && i == ranks.size() / 2) {
      cells += html(
          R"(<span class="rest">{} more, which worked less than those above and more than those below</span>)", hidden);
    }
    cells += html(R"(<span>rank {}</span>{}{}<span class="number">{}</span>)", ranks[i], stackOf(own[0], longest[0]),
                  stackOf(own[1], longest[1]), formatSeconds(totalOf(own[0]).seconds + totalOf(own[1]).seconds));
  }
  // The columns' widths put both calls on one scale.
  const double share = longest[0] > 0 ? 100 * longest[0] / (longest[0] + longest[1]) : 50;
  return html(R"(<div class="stacks" style="grid-template-columns:auto minmax(0,{}fr) minmax(0,{}fr) auto">{})"
              R"(<span class="rest"><i class="key flush waiting"></i>hatched: waiting for another rank</span></div>)",
              share, 100 - share, cells);
}

Html phaseTableOf(const Activity& activity) {
  Html rows;
  for (std::size_t call = 0; call < Activity::kCalls.size(); ++call) {
    std::string_view callName = Activity::kCalls[call];
    for (std::size_t phase = 0; phase < Activity::kPhases.size(); ++phase) {
      std::vector<Spent> ofRank;
      ofRank.reserve(activity.phases.size());
      for (const Activity::Phases& each : activity.phases) ofRank.push_back(each[call][phase]);
      const Spent total = totalOf(ofRank);
      if (total.seconds <= 0) continue;
      const auto hardest = std::max_element(ofRank.begin(), ofRank.end(), [](Spent a, Spent b) {
        return a.seconds - a.waitSeconds < b.seconds - b.waitSeconds;
      });
      rows += html(R"(<tr><th>{}</th><td><i class="key {}"></i>{}</td><td class="number">{}</td>)"
                   R"(<td class="number">{}</td><td class="number">{}</td><td class="quiet">rank {}</td></tr>)",
                   std::exchange(callName, ""), Activity::kPhases[phase], Activity::kPhases[phase],
                   formatSeconds((total.seconds - total.waitSeconds) / activity.ranks()),
                   formatSeconds(total.waitSeconds / activity.ranks()),
                   formatSeconds(hardest->seconds - hardest->waitSeconds), hardest - ofRank.begin());
    }
  }
  return html(R"(<table><tr class="quiet"><td colspan="2"></td><td class="number">working</td>)"
              R"(<td class="number">waiting</td><td colspan="2" class="number">most work</td></tr>{}</table>)",
              rows);
}

}  // namespace

Html drawPhases(const Activity& activity) {
  return html("<div>{}{}</div>", phaseBarsOf(activity), phaseTableOf(activity));
}

}  // namespace crossdock::tools
