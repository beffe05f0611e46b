#include "common/ranks/fabric.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <chrono>
#include <sstream>
#include <thread>
#include <utility>

#include "common/ranks/gather.hpp"
#include "common/text.hpp"

namespace crossdock::tools {
namespace {

std::optional<std::uint64_t> plus(std::optional<std::uint64_t> a, std::optional<std::uint64_t> b) {
  return a || b ? std::optional(a.value_or(0) + b.value_or(0)) : std::nullopt;
}

DeviceGrowth growthBetween(const CounterReading& before, const CounterReading& after) {
  if (!before.bytesSent) return {after.device, std::nullopt, before.source};
  if (!after.bytesSent) return {after.device, std::nullopt, after.source};
  if (*after.bytesSent < *before.bytesSent || after.source != before.source) {
    return {after.device, std::nullopt, "its counters were reset during the run"};
  }
  return {after.device, *after.bytesSent - *before.bytesSent, after.source};
}

std::string encode(const DeviceGrowth& growth) {
  return growth.device + '\0' + (growth.bytes ? std::to_string(*growth.bytes) : "") + '\0' + growth.source + '\0';
}

/// Ranks that share a device see the same counters, which must count once.
void merge(const std::string& encoded, std::vector<DeviceGrowth>& devices) {
  std::istringstream in(encoded);
  DeviceGrowth next;
  for (std::string bytes; getline(getline(getline(in, next.device, '\0'), bytes, '\0'), next.source, '\0');) {
    next.bytes = parseInteger(bytes);
    const auto known =
        std::find_if(devices.begin(), devices.end(), [&](const DeviceGrowth& d) { return d.device == next.device; });
    if (known == devices.end()) {
      devices.push_back(next);
    } else if (next.bytes > known->bytes) {
      *known = next;
    }
  }
}

std::optional<Objection> judgeNode(const NodeTraffic& traffic, std::size_t node, bool hasOnePath) {
  const std::uint64_t growth = traffic.counterGrowth().value_or(0);
  if (growth >= kCounterThreshold) return std::nullopt;
  if (traffic.devices.empty()) {
    return Objection{ExitCode::kInconclusive,
                     fmt::format("node {} does not know its NICs, so the path is unproven", node)};
  }
  std::vector<std::string> names;
  for (const DeviceGrowth& device : traffic.devices) {
    if (!device.bytes && hasOnePath) return std::nullopt;
    if (!device.bytes) {
      return Objection{ExitCode::kInconclusive,
                       fmt::format("node {} cannot read the counters of {} ({}), so the path is unproven", node,
                                   device.device, device.source)};
    }
    names.push_back(device.device);
  }
  return Objection{ExitCode::kFail,
                   fmt::format("node {} sent {}, but the counters of {} grew by only {}, so the rows took another path",
                               node, formatBytes(static_cast<double>(traffic.bytesSent)), joined(names, ", "),
                               formatBytes(static_cast<double>(growth)))};
}

}  // namespace

std::optional<std::uint64_t> NodeTraffic::counterGrowth() const {
  std::optional<std::uint64_t> total;
  for (const DeviceGrowth& device : devices) total = plus(total, device.bytes);
  return total;
}

std::uint64_t FabricEvidence::bytesSent() const {
  std::uint64_t total = 0;
  for (const NodeTraffic& node : nodes) total += node.bytesSent;
  return total;
}

std::optional<std::uint64_t> FabricEvidence::counterGrowth() const {
  std::optional<std::uint64_t> total;
  // Nodes on loopback all read the same counter.
  for (const NodeTraffic& node : nodes) {
    total = loopback ? std::max(total, node.counterGrowth()) : plus(total, node.counterGrowth());
  }
  return total;
}

TrafficMeter::TrafficMeter(const Group& group, NetworkPath path, ReadCounters readCounters)
    : group_(group),
      path_(std::move(path)),
      readCounters_(std::move(readCounters)),
      sentBefore_(path_.bytesSent()),
      before_(readOwnCounters()) {
  meet(group);
}

FabricEvidence TrafficMeter::read() const {
  meet(group_);
  const std::vector<CounterReading> after = readOwnCounters();
  std::string mine;
  for (std::size_t i = 0; i < std::min(before_.size(), after.size()); ++i) {
    mine += encode(growthBetween(before_[i], after[i]));
  }
  const std::vector<std::string> growths = allGatherStrings(group_, mine);
  const std::vector<std::uint64_t> sent = gather(group_, path_.bytesSent() - sentBefore_);

  const std::vector<int>& nodeOfRank = path_.nodeOfRank;
  const int lastNode = *std::max_element(nodeOfRank.begin(), nodeOfRank.end());
  FabricEvidence evidence{path_.transport, std::vector<NodeTraffic>(lastNode + 1)};
  evidence.transport.emulatedWrites = !gatherMessages(group_, evidence.transport.emulatedWrites ? "yes" : "").empty();
  for (int rank = 0; rank < group_.size; ++rank) {
    NodeTraffic& node = evidence.nodes[nodeOfRank[rank]];
    node.bytesSent += sent[rank];
    merge(growths[rank], node.devices);
  }
  evidence.loopback = std::all_of(evidence.nodes.begin(), evidence.nodes.end(), [](const NodeTraffic& node) {
    return node.devices.size() == 1 && node.devices.front().device == "lo";
  });
  return evidence;
}

FabricEvidence TrafficMeter::readSettled() const {
  FabricEvidence evidence = read();
  // Drivers refresh their counters every few milliseconds, or as rarely as every two seconds.
  for (const int milliseconds : {50, 2000}) {
    if (!anyFails(judgeCounters(evidence))) break;
    std::this_thread::sleep_for(std::chrono::milliseconds(milliseconds));
    evidence = read();
  }
  return evidence;
}

std::vector<CounterReading> TrafficMeter::readOwnCounters() const {
  return readCounters_ ? readCounters_(path_.transport.devices) : readCounters(path_.transport.devices);
}

bool providerMatches(const std::string& provider, const std::string& wanted) {
  std::string core = folded(provider.substr(0, provider.find(';')));
  if (folded(wanted) == folded(provider) || folded(wanted) == core) return true;
  if (core == "efadirect") core = "efa";
  if (core == "net" || core == "sockets") core = "tcp";
  return folded(wanted) == core;
}

std::vector<Objection> judgeCounters(const FabricEvidence& evidence) {
  // NCCL does not say which NICs it takes, and those of the exchange carry only headers.
  if (evidence.transport.provider == "nccl") return {};
  // A verbs connection is a queue pair of its device, and has nothing to fall back on.
  const bool hasOnePath = evidence.transport.provider == "verbs" && evidence.transport.library.starts_with("libfabric");
  std::vector<Objection> objections;
  for (std::size_t node = 0; evidence.tested() && node < evidence.nodes.size(); ++node) {
    if (const auto objection = judgeNode(evidence.nodes[node], node, hasOnePath)) objections.push_back(*objection);
  }
  return objections;
}

std::optional<Objection> judgeProvider(const FabricEvidence& evidence, const std::string& required) {
  if (!evidence.tested()) {
    return Objection{ExitCode::kInconclusive,
                     fmt::format("--require-provider {} cannot be met on one node; run on two or more", required)};
  }
  const Transport& used = evidence.transport;
  if (providerMatches(used.provider, required)) return std::nullopt;
  const bool chosenByTorch = used.library == "NCCL" || used.library == "Gloo";
  const std::string remedy =
      chosenByTorch ? fmt::format("{} chose that, and `crossdock doctor` shows what the machine offers", used.library)
                    : fmt::format("run with CROSSDOCK_PROVIDER={} to learn why it was passed over", required);
  return Objection{ExitCode::kFail, fmt::format("the rows went over {}, not {}; {}", used.provider, required, remedy)};
}

bool anyFails(const std::vector<Objection>& objections) {
  return std::any_of(objections.begin(), objections.end(),
                     [](const Objection& objection) { return objection.severity == ExitCode::kFail; });
}

std::vector<std::vector<std::string>> describeFabric(const FabricEvidence& fabric) {
  using Row = std::vector<std::string>;
  constexpr std::size_t kMostNodes = 8;
  const auto bytes = [](std::uint64_t count) { return formatBytes(static_cast<double>(count)); };
  if (!fabric.tested()) return {Row{"fabric", "not tested: all ranks are on one node"}};
  std::vector<Row> rows;
  rows.push_back({"fabric", fmt::format("{} ({}){}{}", fabric.transport.provider, fabric.transport.library,
                                        fabric.transport.emulatedWrites ? ", with writes emulated in software" : "",
                                        fabric.loopback ? " on loopback; no real network was tested" : "")});
  if (!fabric.transport.gpuPath.empty()) rows.push_back({"GPU to NIC", "through " + fabric.transport.gpuPath});
  if (fabric.transport.provider == "nccl")
    rows.push_back({"NCCL's network", "not checked; NCCL_DEBUG=INFO names it, and the NICs below carry only headers"});
  if (fabric.loopback) {
    const auto growth = fabric.counterGrowth();
    rows.push_back({"traffic", fmt::format("sent {}; lo {}", bytes(fabric.bytesSent()),
                                           growth ? "grew by " + bytes(*growth) : "is unreadable")});
    return rows;
  }
  for (std::size_t node = 0; node < std::min(fabric.nodes.size(), kMostNodes); ++node) {
    const NodeTraffic& traffic = fabric.nodes[node];
    const auto growth = traffic.counterGrowth();
    const std::string devices =
        traffic.devices.size() == 1 ? traffic.devices[0].device : counted(std::ssize(traffic.devices), "NIC");
    rows.push_back({fmt::format("node {}", node), fmt::format("sent {}; {} {}", bytes(traffic.bytesSent), devices,
                                                              growth ? "grew by " + bytes(*growth) : "unreadable")});
  }
  if (fabric.nodes.size() > kMostNodes) rows.push_back({"...", "--json lists every node"});
  return rows;
}

}  // namespace crossdock::tools
