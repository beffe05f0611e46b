#pragma once

#include <cstdint>
#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include "base/workers.hpp"
#include "crossdock/statistics.hpp"
#include "device/store_tuner.hpp"
#include "exchange/mesh.hpp"
#include "exchange/scatter.hpp"
#include "exchange/standings.hpp"
#include "exchange/summer.hpp"
#include "exchange/tracer.hpp"
#include "plan/atlas.hpp"

namespace crossdock::exchange {

/// Leases that a rank which missed its deadline may still write. Each is held until all such ranks have moved on or are
/// harmless.
class Quarantine {
 public:
  void hold(std::shared_ptr<node::Lease> lease, std::vector<int> writers);
  /// `writer` has entered a later call than any that is held here.
  void acquit(int writer) {
    for (Held& held : held_) std::erase(held.writers, writer);
  }
  void sweep(const Mesh& mesh);

 private:
  struct Held {
    std::shared_ptr<node::Lease> lease;
    std::vector<int> writers;
  };
  std::vector<Held> held_;
};

/// The statistics, which any thread may read while a call runs.
class Ledger {
 public:
  template <typename Change>
  void update(const Change& change) {
    const std::lock_guard lock(mutex_);
    change(totals_);
  }
  [[nodiscard]] Statistics read() const {
    const std::lock_guard lock(mutex_);
    return totals_;
  }

 private:
  mutable std::mutex mutex_;
  Statistics totals_;
};

/// What calls work with. It belongs to whichever thread is driving them.
struct Context {
  Context(int self, plan::Topology nodes, std::unique_ptr<Mesh> connections, int threads, Ledger& totals);

  [[nodiscard]] const plan::Paths& paths(bool direct) const { return direct ? directPaths : relayedPaths; }
  [[nodiscard]] node::Heap& heap() const { return *mesh->home().heap(); }
  [[nodiscard]] std::shared_ptr<const plan::Atlas> atlasFor(const Placement& placement);
  /// Adds a dispatch's selections of this rank's experts to the statistics.
  void countLoads(const Placement& placement, std::span<const std::int64_t> selections) const;
  /// How many items to move before the peers and the deadline get another look.
  [[nodiscard]] std::int64_t sliceOf(std::size_t itemBytes) const;

  const int rank;
  const plan::Topology topology;
  const plan::Paths relayedPaths;
  const plan::Paths directPaths;
  /// Routes share this pointer, which tells them from another exchange's and counts them.
  const std::shared_ptr<const void> identity = std::make_shared<char>();
  const std::unique_ptr<Mesh> mesh;
  Ledger& ledger;
  base::Workers workers;
  Standings standings{topology.ranks()};
  Tracer tracer{topology.ranks()};

  std::vector<std::uint8_t> masked;  ///< Per rank. Never cleared.
  std::vector<int> maskedRanks;      ///< The same, ascending.
  Quarantine quarantine;
  /// A bound that recent dispatches have stayed under.
  plan::Load expectedLoad;
  device::StoreTuner outputStores;
  device::StoreTuner stagingStores;

  // Kept between calls only to spare allocations.
  std::shared_ptr<const plan::Atlas> lastAtlas;
  base::Encoder encoder;
  Counts counts;
  Grant grant;
  std::vector<Summer> summers;              ///< Per worker.
  std::vector<Scatter::Scratch> scratches;  ///< Likewise.
};

}  // namespace crossdock::exchange
