#include "inspect/environment/discovery.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <array>

#include "common/text.hpp"

namespace crossdock::tools {
namespace {

Found firstPath(const Discovered& wanted, const Machine& machine) {
  for (const std::string& path : wanted.candidates) {
    if (machine.has(path)) return {wanted.what == Discovery::kFirstPath ? path : path.substr(0, path.rfind('/'))};
  }
  return {.failure =
              fmt::format("this node has no {}{}", wanted.candidates.empty() ? "path" : wanted.candidates.front(),
                          wanted.candidates.size() > 1 ? ", nor any other of the profile's paths" : "")};
}

/// A RoCE port without a routable address reaches no peer, however active it is.
std::vector<RdmaPort> usablePorts(const Machine& machine, LinkLayer layer) {
  std::vector<RdmaPort> ports = machine.portsOf(layer);
  std::erase_if(ports,
                [&](const RdmaPort& port) { return !port.active() || (layer == LinkLayer::kRoce && !port.bestGid); });
  return ports;
}

Found noPorts(LinkLayer layer) {
  return {.failure = fmt::format("this node has no active {} port{}", nameOf(layer),
                                 layer == LinkLayer::kRoce ? " with an address" : "")};
}

Found devices(const Machine& machine, LinkLayer layer) {
  std::vector<std::string> names;
  for (const RdmaPort& port : usablePorts(machine, layer)) {
    const auto siblings = std::count_if(machine.rdmaPorts.begin(), machine.rdmaPorts.end(),
                                        [&](const RdmaPort& other) { return other.device == port.device; });
    names.push_back(siblings == 1 ? port.device : fmt::format("{}:{}", port.device, port.number));
  }
  // Without the equals sign NCCL matches prefixes, and mlx5_1 would bring in mlx5_10.
  return names.empty() ? noPorts(layer) : Found{"=" + joined(names, ",")};
}

/// NCCL takes one index for all devices, and picks one for each if it is given none.
Found gidIndex(const Machine& machine) {
  const std::vector<RdmaPort> ports = usablePorts(machine, LinkLayer::kRoce);
  if (ports.empty()) return noPorts(LinkLayer::kRoce);
  const int index = ports.front().bestGid.value_or(RoceGid{}).index;
  for (const RdmaPort& port : ports) {
    if (!port.bestGid || !port.bestGid->version2) return {.failure = port.device + " has no routable RoCE v2 GID"};
    if (port.bestGid->index != index) {
      return {.failure = fmt::format("the best GID is number {} on {} but {} on {}", index, ports.front().device,
                                     port.bestGid->index, port.device)};
    }
  }
  return {std::to_string(index)};
}

/// "06" in "0000:06:00.0".
std::string_view busOf(const Interface& interface) {
  const std::size_t colon = interface.busAddress.find(':');
  return colon == std::string::npos ? "" : std::string_view(interface.busAddress).substr(colon + 1, 2);
}

Found tcpxoHostNic(const Machine& machine) {
  std::string name;
  for (const Interface& interface : machine.interfaces) {
    if (busOf(interface) != "00" || !interface.busAddress.ends_with(".0") || !interface.up) continue;
    if (name.empty() || interface.defaultRoute) name = interface.name;
  }
  return {name, "this node has no interface on PCI bus 00"};
}

Found tcpxoGpuNics(const Machine& machine) {
  // In the order of the GPUs that they serve.
  constexpr std::array kBuses{"06", "07", "0d", "0e", "86", "87", "8d", "8e"};
  std::vector<std::string> names;
  for (const char* bus : kBuses) {
    const auto found = std::find_if(machine.interfaces.begin(), machine.interfaces.end(),
                                    [&](const Interface& interface) { return busOf(interface) == bus; });
    if (found == machine.interfaces.end()) {
      return {.failure = fmt::format("this node has no interface on PCI bus {}, as an A3 Mega has", bus)};
    }
    names.push_back(found->name);
  }
  return {joined(names, ",")};
}

}  // namespace

Found discover(const Discovered& wanted, const Machine& machine) {
  switch (wanted.what) {
    case Discovery::kRoceDevices:
      return devices(machine, LinkLayer::kRoce);
    case Discovery::kRoceGidIndex:
      return gidIndex(machine);
    case Discovery::kInfinibandDevices:
      return devices(machine, LinkLayer::kInfiniband);
    case Discovery::kTcpxoHostNic:
      return tcpxoHostNic(machine);
    case Discovery::kTcpxoGpuNics:
      return tcpxoGpuNics(machine);
    default:
      return firstPath(wanted, machine);
  }
}

}  // namespace crossdock::tools
