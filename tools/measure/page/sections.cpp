#include "measure/page/sections.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <numeric>

#include "common/text.hpp"
#include "measure/page/charts.hpp"
#include "measure/page/phases.hpp"

namespace crossdock::tools {
namespace {

double sumOf(std::span<const double> values) { return std::accumulate(values.begin(), values.end(), 0.0); }

int indexOfMost(std::span<const double> values) {
  return static_cast<int>(std::max_element(values.begin(), values.end()) - values.begin());
}

double mostOverMean(std::span<const double> values) {
  const double sum = sumOf(values);
  return sum > 0 ? values[indexOfMost(values)] * static_cast<double>(values.size()) / sum : 1;
}

std::string percentOf(double part, double whole) { return fmt::format("{:.0f}%", whole > 0 ? 100 * part / whole : 0); }

/// Per rank: the selections of its experts.
std::vector<double> rankLoadsOf(const Activity& activity) {
  std::vector<double> loads(activity.ranks());
  for (std::size_t expert = 0; expert < activity.expertLoads.size(); ++expert) {
    loads[activity.rankOfExpert[expert]] += activity.expertLoads[expert];
  }
  return loads;
}

/// Per rank: how long all others together waited for it.
std::vector<double> awaitedSecondsOf(const Activity& activity) {
  std::vector<double> seconds(activity.ranks());
  for (int waiter = 0; waiter < activity.ranks(); ++waiter) {
    for (int awaited = 0; awaited < activity.ranks(); ++awaited) seconds[awaited] += activity.waited(waiter, awaited);
  }
  return seconds;
}

std::vector<Tile> tilesOf(const View& view) {
  const Activity& activity = view.activity;
  std::vector<Tile> tiles = view.tiles;
  const std::vector<double> loads = rankLoadsOf(activity);
  tiles.push_back({"Busiest rank", fmt::format("rank {}", indexOfMost(loads)),
                   fmt::format("{:.2f}× the mean load", mostOverMean(loads))});
  const std::vector<double> awaited = awaitedSecondsOf(activity);
  if (sumOf(awaited) <= 0) return tiles;
  const int slowest = indexOfMost(awaited);
  const std::string host = activity.hostOfRank.empty() ? "" : ", on " + activity.hostOfRank[slowest];
  tiles.push_back({"Most waited for", fmt::format("rank {}", slowest),
                   fmt::format("{} of all waiting{}", percentOf(awaited[slowest], sumOf(awaited)), host)});
  return tiles;
}

Html sectionOf(const char* id, const char* title, const std::string& caption, const Html& body) {
  return html(R"(<section class="{}"><h2>{}</h2><p>{}</p>{}</section>)", id, title, caption, body);
}

Html comparisonOf(const std::vector<Contender>& contenders) {
  constexpr const char* kTitle = "Against the baselines";
  if (contenders.empty()) return sectionOf("baselines", kTitle, "These round trips were checked, and not timed.", {});
  const double ours = contenders.front().seconds.value_or(0);
  double longest = 0;
  for (const Contender& each : contenders) longest = std::max(longest, each.seconds.value_or(0));
  Html rows;
  for (const Contender& each : contenders) {
    if (!each.seconds) {
      rows += html(R"(<tr class="absent"><th>{}</th><td colspan="4">Not measured: {}</td></tr>)", each.name, each.note);
      continue;
    }
    const bool isOurs = &each == &contenders.front();
    rows += html(R"(<tr class="{}"><th>{}</th><td class="track"><i style="width:{}%"></i></td><td class="number">{})"
                 R"(</td><td class="number">{}</td><td class="quiet">{}</td></tr>)",
                 isOurs ? "ours" : "theirs", each.name, 100 * *each.seconds / longest, formatSeconds(*each.seconds),
                 isOurs ? "" : fmt::format("{:.2f}×", *each.seconds / ours), each.note);
  }
  return sectionOf("baselines", kTitle,
                   "The slowest rank's median round trip, and its ratio to Crossdock's. Shorter is better.",
                   html("<table>{}</table>", rows));
}

std::string describeCells(const RankMap& map) {
  const int ranks = map.ranksPerCell();
  return ranks == 1 ? "" : fmt::format(" A cell shows the largest of {0} × {0} pairs.", ranks);
}

Html trafficOf(const View& view) {
  const Activity& activity = view.activity;
  const auto describe = [&](int source, int receiver) {
    const double rows = activity.rows(source, receiver);
    return fmt::format("rank {} to rank {}: {} rows, {}", source, receiver, formatAmount(rows),
                       formatBytes(rows * view.bytesPerRow));
  };
  const RankMap map{"blue",
                    "from rank",
                    "to rank",
                    activity.nodeOfRank,
                    [&](int source, int receiver) { return activity.rows(source, receiver); },
                    formatAmount,
                    describe};
  double all = 0;
  double remote = 0;
  for (int source = 0; source < activity.ranks(); ++source) {
    for (int receiver = 0; receiver < activity.ranks(); ++receiver) {
      all += activity.rows(source, receiver);
      if (activity.nodeOfRank[source] != activity.nodeOfRank[receiver]) remote += activity.rows(source, receiver);
    }
  }
  const std::string crossing = remote > 0 ? fmt::format(", {} from other nodes", percentOf(remote, all)) : "";
  return sectionOf("traffic", "Traffic",
                   fmt::format("Rows that a dispatch delivers: {} in all{}.{}", formatBytes(all * view.bytesPerRow),
                               crossing, describeCells(map)),
                   drawMap(map));
}

Html waitsOf(const Activity& activity) {
  const auto describe = [&](int waiter, int awaited) {
    return fmt::format("rank {} waited {} for rank {}", waiter, formatSeconds(activity.waited(waiter, awaited)),
                       awaited);
  };
  const RankMap map{"orange",
                    "waiting rank",
                    "awaited rank",
                    activity.nodeOfRank,
                    [&](int waiter, int awaited) { return activity.waited(waiter, awaited); },
                    formatSeconds,
                    describe};
  return sectionOf("waits", "Who waited for whom",
                   "Idle time in a round trip. A strong column is a slow rank." + describeCells(map), drawMap(map));
}

Html loadsOf(const Activity& activity) {
  const std::vector<double>& experts = activity.expertLoads;
  const std::vector<double> ranks = rankLoadsOf(activity);
  const auto describeExpert = [&](int expert) {
    return fmt::format("expert {}, on rank {}: {}", expert, activity.rankOfExpert[expert],
                       formatAmount(experts[expert]));
  };
  const auto describeRank = [&](int rank) { return fmt::format("rank {}: {}", rank, formatAmount(ranks[rank])); };
  const auto isOdd = [](int rank) { return rank % 2 != 0; };
  const bool shared = std::max(experts.size(), ranks.size()) > Columns::kMost;
  const std::string caption = fmt::format(
      "Selections in a dispatch. Expert {} gets {:.2f}× the mean (dashed), and rank {} gets {:.2f}×. "
      "Idle experts: {} of {}.{}",
      indexOfMost(experts), mostOverMean(experts), indexOfMost(ranks), mostOverMean(ranks),
      std::count(experts.begin(), experts.end(), 0.0), experts.size(),
      shared ? " Where neighbours share a bar, it shows the largest." : " Shades alternate by rank.");
  return sectionOf("loads", "Expert loads", caption,
                   html("<div>{}{}</div>",
                        drawColumns({760, "expert", experts,
                                     [&](int expert) { return isOdd(activity.rankOfExpert[expert]); }, describeExpert}),
                        drawColumns({320, "rank", ranks, isOdd, describeRank})));
}

}  // namespace

Html drawTiles(std::span<const Tile> tiles) {
  Html items;
  for (const Tile& tile : tiles) {
    items += html(R"(<div class="tile{}{}"><dt>{}</dt><dd><b>{}</b>{}</dd></div>)", tile.isBad ? " bad" : "",
                  tile.value.size() > 12 ? " long" : "", tile.label, tile.value, tile.detail);
  }
  return tiles.empty() ? items : html(R"(<dl class="tiles">{}</dl>)", items);
}

Html drawView(const View& view) {
  const Activity& activity = view.activity;
  const std::string caption =
      fmt::format("Means over {}. {}", counted(activity.roundTrips, "round trip"), view.caption);
  return html(R"({}{}<div class="pair">{}{}</div>{}{})", drawTiles(tilesOf(view)), comparisonOf(view.contenders),
              trafficOf(view), waitsOf(activity), sectionOf("phases", "Time by phase", caption, drawPhases(activity)),
              loadsOf(activity));
}

}  // namespace crossdock::tools
