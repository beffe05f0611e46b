// Times what one rank computes to plan a dispatch in a large job, with no communication, and prints one JSON object.

#include <fmt/core.h>

#include <algorithm>
#include <numeric>
#include <random>
#include <vector>

#include "base/clock.hpp"
#include "crossdock/error.hpp"
#include "plan/route_tables.hpp"

namespace crossdock::plan {
namespace {

constexpr int kRanks = 1024;
constexpr int kRanksPerNode = 8;
constexpr int kExperts = 2048;
constexpr int kTokens = 4096;
constexpr int kTopk = 8;
constexpr int kRoutings = 4;
constexpr int kIterations = 200;

using Ids = std::vector<std::int32_t>;

Ids drawIds(std::mt19937& random) {
  Ids ids;
  while (ids.size() < std::size_t{kTokens} * kTopk) {
    const auto id = static_cast<std::int32_t>(random() % kExperts);
    if (std::find(ids.end() - static_cast<int>(ids.size() % kTopk), ids.end(), id) == ids.end()) ids.push_back(id);
  }
  return ids;
}

/// What rank 0 has before it plans, and what the others' headers and grants would tell it.
struct Routing {
  Routing(const Atlas& atlas, const Paths& paths, std::mt19937& random) : counts(kRanks), tokensFrom(kRanks) {
    std::vector<Inbound> members(paths.members.size(), Inbound(kRanks, atlas.expertsOfMember(0)));
    for (int source = 0; source < kRanks; ++source) {
      const Ids ids = drawIds(random);
      const Outbound outbound(Tensor::view(ids.data(), DType::kInt32, kTokens, kTopk), atlas, paths);
      for (std::size_t member = members.size(); member-- > 0;) {
        counts[source].clear();
        for (const int expert : atlas.placement().expertsOf(paths.members[member]))
          counts[source].push_back(outbound.selections[expert]);
        tokensFrom[source] = outbound.tokensTo[paths.members[member]];
        members[member].add(source, tokensFrom[source], counts[source]);
      }
      if (source == 0) own = ids;
    }
    for (Inbound& inbound : members) {
      inbound.arrange({});
      inbound.appendShare(0, shares.emplace_back());
      sizes.push_back({inbound.extent.rows, inbound.extent.records});
    }
  }

  Ids own;
  std::vector<Ids> counts;  ///< Per source.
  Ids tokensFrom;
  std::vector<Ids> shares;  ///< Per member.
  std::vector<Load> sizes;
};

/// Counting, the counts for every header, prefix sums, the shares of every grant, and a place for every own slot.
void planOnce(const Routing& routing, const Atlas& atlas, const Paths& paths) {
  const Placement& placement = atlas.placement();
  Outbound outbound(Tensor::view(routing.own.data(), DType::kInt32, kTokens, kTopk), atlas, paths);
  const Load heaviest = outbound.heaviestLoad(placement, {});
  Ids headers;
  for (int rank = 0; rank < kRanks; ++rank) {
    for (const int expert : placement.expertsOf(rank)) headers.push_back(outbound.selections[expert]);
  }

  Inbound inbound(kRanks, atlas.expertsOfMember(0));
  for (int source = 0; source < kRanks; ++source)
    inbound.add(source, routing.tokensFrom[source], routing.counts[source]);
  inbound.arrange({});
  Ids grants;
  for (const auto& sources : paths.held) {
    for (const int source : sources) inbound.appendShare(source, grants);
  }

  Cursors cursors(atlas, Layout::kExpert, paths.members.size());
  for (std::size_t member = 0; member < paths.members.size(); ++member) {
    std::span<const std::int32_t> shares = routing.shares[member];
    cursors.grant(member, routing.sizes[member], shares);
  }
  cursors.shift(outbound, paths, outbound.slots);

  if (heaviest.rows == 0 || inbound.extent.rows != routing.sizes.front().rows ||
      std::accumulate(headers.begin(), headers.end(), 0) != kTokens * kTopk) {
    throw Error(ErrorCode::kProtocol, "the plan is wrong");
  }
}

double medianMicroseconds() {
  std::vector<int> nodeOfRank(kRanks);
  for (int rank = 0; rank < kRanks; ++rank) nodeOfRank[rank] = rank / kRanksPerNode;
  const Paths paths(Topology(nodeOfRank), 0, false);
  const Atlas atlas(Placement::blocks(kExperts, kRanks), paths);
  std::mt19937 random(1);
  std::vector<Routing> routings;
  while (routings.size() < kRoutings) routings.emplace_back(atlas, paths, random);

  std::vector<double> times;
  for (int i = 0; i < kIterations; ++i) {
    const auto start = base::Clock::now();
    planOnce(routings[i % kRoutings], atlas, paths);
    times.push_back(base::toSeconds(base::Clock::now() - start) * 1e6);
  }
  std::sort(times.begin(), times.end());
  return times[kIterations / 2];
}

}  // namespace
}  // namespace crossdock::plan

int main() {
  try {
    fmt::print("{{\"format_version\": 1, \"planning_us\": {:.1f}}}\n", crossdock::plan::medianMicroseconds());
  } catch (const std::exception& error) {
    fmt::print(stderr, "{}\n", error.what());
    return 1;
  }
  return 0;
}
