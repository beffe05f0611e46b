#include <fmt/core.h>

#include "common/text.hpp"
#include "measure/page/charts.hpp"
#include "measure/probe/probe.hpp"

namespace crossdock::tools {
namespace {

Tile fabricTileOf(const FabricEvidence& fabric) {
  if (!fabric.tested()) return {"Fabric", "not tested", "all ranks are on one node"};
  const auto growth = fabric.counterGrowth();
  return {"Fabric", fabric.transport.provider,
          fabric.loopback ? "on loopback; no real network"
          : growth        ? fmt::format("NIC counters grew by {}", formatBytes(static_cast<double>(*growth)))
                          : "NIC counters are unreadable"};
}

}  // namespace

Page toPage(const Workload& workload, const ProbeResult& result) {
  const Tally& tally = result.tally;
  const auto amount = [](std::int64_t count) { return formatAmount(static_cast<double>(count)); };
  Page page{"probe",
            {fmt::format("{} on {}; {}", counted(result.ranks, "rank"), counted(std::ssize(result.nodeSizes), "node"),
                         result.gpus.describe()),
             workload.describeRows()}};
  for (const Objection& objection : result.objections) page.problems.push_back(objection.reason);
  page.tiles = {{"Rows checked", amount(tally.rowsReceived), fmt::format("{} wrong", tally.wrongArrivals),
                 tally.wrongArrivals > 0},
                {"Sums checked", amount(tally.tokens),
                 fmt::format("{} with wrong bits, {} dropped", tally.wrongBits, tally.dropped),
                 tally.wrongBits + tally.dropped > 0},
                {"Worst error", fmt::format("{:.2g}", tally.worstError), fmt::format("the limit is {}", kTolerance),
                 tally.beyondTolerance > 0},
                fabricTileOf(result.fabric),
                {"Digest", result.digest(), "of all outputs"}};
  page.views.push_back({.label = fmt::format("{}, checked", counted(workload.tokens, "token")),
                        .caption = "Their memory is cold, and ranks also wait for each other's checks.",
                        .activity = result.activity,
                        .bytesPerRow = workload.hidden * sizeOf(workload.dtype)});
  return page;
}

}  // namespace crossdock::tools
