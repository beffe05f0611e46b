#include <fmt/core.h>

#include <algorithm>

#include "ops/probe/probe.hpp"
#include "ops/text.hpp"

namespace crossdock::ops {
namespace {

using Rows = std::vector<std::vector<std::string>>;

/// Longer lists are left to the JSON report.
constexpr std::size_t kMostListed = 8;

std::string bytes(std::uint64_t count) { return formatBytes(static_cast<double>(count)); }

void describeTokens(const Tally& tally, Rows& rows) {
  rows.push_back(
      {"dispatch", fmt::format("{} received, {} wrong", counted(tally.rowsReceived, "row"), tally.wrongArrivals)});
  rows.push_back({"combine", fmt::format("{} returned, {} dropped, {} with wrong bits", counted(tally.tokens, "token"),
                                         tally.dropped, tally.wrongBits)});
  rows.push_back(
      {"error", fmt::format("{:.2g} of the worst token's size; the limit is {}", tally.worstError, kTolerance)});
}

void describeFabric(const FabricEvidence& fabric, Rows& rows) {
  if (!fabric.tested()) return rows.push_back({"fabric", "not tested: all ranks are on one node"});
  rows.push_back({"fabric", fmt::format("{} ({}){}{}", fabric.transport.provider, fabric.transport.library,
                                        fabric.transport.emulatedWrites ? ", with writes emulated in software" : "",
                                        fabric.loopback ? " on loopback; no real network was tested" : "")});
  if (!fabric.transport.gpuPath.empty()) rows.push_back({"GPU to NIC", "through " + fabric.transport.gpuPath});
  if (fabric.loopback) {
    const auto growth = fabric.counterGrowth();
    return rows.push_back({"traffic", fmt::format("sent {}; lo {}", bytes(fabric.bytesSent()),
                                                  growth ? "grew by " + bytes(*growth) : "is unreadable")});
  }
  for (std::size_t node = 0; node < std::min(fabric.nodes.size(), kMostListed); ++node) {
    const NodeTraffic& traffic = fabric.nodes[node];
    const auto growth = traffic.counterGrowth();
    const std::string devices =
        traffic.devices.size() == 1 ? traffic.devices[0].device : counted(std::ssize(traffic.devices), "NIC");
    rows.push_back({fmt::format("node {}", node), fmt::format("sent {}; {} {}", bytes(traffic.bytesSent), devices,
                                                              growth ? "grew by " + bytes(*growth) : "unreadable")});
  }
  if (fabric.nodes.size() > kMostListed) rows.push_back({"...", "--json lists every node"});
}

}  // namespace

std::string toText(const Workload& workload, const ProbeResult& result) {
  Rows rows{{"job", fmt::format("{} on {}, {} each, {}", counted(result.ranks, "rank"),
                                counted(std::ssize(result.nodeSizes), "node"), counted(workload.tokens, "token"),
                                counted(result.rounds, "round"))},
            {"shape", workload.describeRows()},
            {"device", result.gpus.describe()}};
  describeTokens(result.tally, rows);
  describeFabric(result.fabric, rows);
  rows.push_back({"digest", result.digest()});

  std::string text = '\n' + formatTable(rows) + '\n';
  const std::size_t listed = std::min(result.objections.size(), kMostListed);
  for (std::size_t i = 0; i < listed; ++i) text += fmt::format("- {}\n", result.objections[i].reason);
  if (listed < result.objections.size()) text += fmt::format("- and {} more\n", result.objections.size() - listed);
  return fmt::format("{}{}\n", text, verdictOf(result.verdict()));
}

}  // namespace crossdock::ops
