#include "exchange/context.hpp"

#include <algorithm>

namespace crossdock::exchange {

void Quarantine::hold(std::shared_ptr<node::Lease> lease, std::vector<int> writers) {
  if (!lease || writers.empty()) return;
  lease->markQuarantined();
  held_.push_back({std::move(lease), std::move(writers)});
}

void Quarantine::sweep(const Mesh& mesh) {
  std::erase_if(held_, [&](const Held& held) {
    return std::all_of(held.writers.begin(), held.writers.end(),
                       [&](int rank) { return mesh.neighbour(rank)->isHarmless(); });
  });
}

Context::Context(int self, plan::Topology nodes, std::unique_ptr<Mesh> connections, int threads, Ledger& totals)
    : rank(self),
      topology(std::move(nodes)),
      relayedPaths(topology, self, false),
      directPaths(topology, self, true),
      mesh(std::move(connections)),
      ledger(totals),
      workers(threads),
      masked(topology.ranks()),
      summers(threads),
      scratches(threads) {}

std::shared_ptr<const plan::Atlas> Context::atlasFor(const Placement& placement) {
  if (!lastAtlas || lastAtlas->placement().digest() != placement.digest()) {
    lastAtlas = std::make_shared<plan::Atlas>(placement, relayedPaths);
  }
  return lastAtlas;
}

void Context::countLoads(const Placement& placement, std::span<const std::int64_t> selections) const {
  ledger.update([&](Statistics& totals) {
    totals.expertLoads.resize(std::max<std::size_t>(totals.expertLoads.size(), placement.experts()));
    const std::int64_t* count = selections.data();
    for (const int expert : placement.expertsOf(rank)) totals.expertLoads[expert] += *count++;
  });
}

std::int64_t Context::sliceOf(std::size_t itemBytes) const {
  // The network moves only between slices, so they are short when there is one.
  const std::size_t bytes =
      (mesh->network() != nullptr ? std::size_t{3} << 20 : std::size_t{16} << 20) * workers.threads();
  constexpr std::size_t kLeastItemBytes = 256;  // Even an empty item takes time.
  return static_cast<std::int64_t>(
      std::max<std::size_t>(bytes / std::max(itemBytes, kLeastItemBytes), workers.threads()));
}

}  // namespace crossdock::exchange
