#include "measure/page/activity.hpp"

#include <algorithm>
#include <functional>

#include "common/ranks/gather.hpp"
#include "common/ranks/plan.hpp"
#include "hooks/system.hpp"

namespace crossdock::tools {
namespace {

template <typename T>
std::vector<float> meansOf(const std::vector<T>& totals, std::int64_t count) {
  std::vector<float> means(totals.size());
  for (std::size_t i = 0; i < means.size(); ++i) means[i] = static_cast<double>(totals[i]) / count;
  return means;
}

Activity::Phases meanPhasesOf(const Profile& profile, std::int64_t count) {
  Activity::Phases phases{};
  for (const PhaseTime& each : profile.phases) {
    const auto* call = std::find(Activity::kCalls.begin(), Activity::kCalls.end(), each.call);
    const auto* phase = std::find(Activity::kPhases.begin(), Activity::kPhases.end(), each.phase);
    if (call == Activity::kCalls.end() || phase == Activity::kPhases.end()) continue;
    phases[call - Activity::kCalls.begin()][phase - Activity::kPhases.begin()] = {
        static_cast<float>(each.seconds / count), static_cast<float>(each.waitSeconds / count)};
  }
  return phases;
}

}  // namespace

std::vector<std::int64_t> gatherExpertLoads(const Group& group, const Exchange& exchange) {
  // Each rank sends its own experts' alone, or a large job would gather ranks x experts of them.
  const Placement placement = exchange.placement();
  const std::vector<std::int64_t> own = exchange.statistics().expertLoads;
  hooks::Encoder out;
  for (const int expert : placement.expertsOf(group.rank)) out.put(own[expert]);
  const std::vector<std::string> all = allGatherStrings(group, out.text());
  std::vector<std::int64_t> loads(placement.experts());
  for (int rank = 0; rank < group.size; ++rank) {
    hooks::Decoder in(all[rank]);
    for (const int expert : placement.expertsOf(rank)) loads[expert] = in.get<std::int64_t>();
  }
  return loads;
}

Activity gatherActivity(const Group& group, const Exchange& exchange, std::int64_t roundTrips,
                        std::span<const std::int64_t> earlierLoads) {
  const Profile profile = exchange.statistics().profile;
  Activity activity{.roundTrips = roundTrips,
                    .nodeOfRank = exchange.nodeOfRank(),
                    .hostOfRank = gatherMachineNames(group, ""),
                    .rowsFrom = gatherArrays(group, meansOf(profile.rowsFrom, roundTrips)),
                    .waitSeconds = gatherArrays(group, meansOf(profile.waitSeconds, roundTrips)),
                    .phases = gather(group, meanPhasesOf(profile, roundTrips))};
  std::vector<std::string>& hosts = activity.hostOfRank;
  if (std::adjacent_find(hosts.begin(), hosts.end(), std::not_equal_to()) == hosts.end()) hosts.clear();

  const Placement placement = exchange.placement();
  const std::vector<std::int64_t> loads = gatherExpertLoads(group, exchange);
  for (int expert = 0; expert < placement.experts(); ++expert) {
    const std::int64_t load = loads[expert] - (earlierLoads.empty() ? 0 : earlierLoads[expert]);
    activity.expertLoads.push_back(static_cast<double>(load) / roundTrips);
    activity.rankOfExpert.push_back(placement.rankOf(expert));
  }
  return activity;
}

}  // namespace crossdock::tools
