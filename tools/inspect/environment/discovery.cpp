// The values of a profile that only the node knows.

#include <fmt/core.h>

#include <algorithm>
#include <array>

#include "common/text.hpp"
#include "inspect/environment/profile.hpp"

namespace crossdock::tools {
namespace {

Found firstPath(const Discovered& wanted, const Machine& machine) {
  for (const std::string& path : wanted.candidates) {
    if (machine.has(path)) return {wanted.what == "path" ? path : path.substr(0, path.rfind('/'))};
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

template <LinkLayer Layer>
Found devices(const Machine& machine) {
  std::vector<std::string> names;
  for (const RdmaPort& port : usablePorts(machine, Layer)) {
    const auto siblings = std::ranges::count(machine.rdmaPorts, port.device, &RdmaPort::device);
    names.push_back(siblings == 1 ? port.device : fmt::format("{}:{}", port.device, port.number));
  }
  // Without the equals sign NCCL matches prefixes, and mlx5_1 would bring in mlx5_10.
  return names.empty() ? noPorts(Layer) : Found{"=" + joined(names, ",")};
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
  for (const std::string_view bus : kBuses) {
    const auto found = std::ranges::find(machine.interfaces, bus, busOf);
    if (found == machine.interfaces.end()) {
      return {.failure = fmt::format("this node has no interface on PCI bus {}, as an A3 Mega has", bus)};
    }
    names.push_back(found->name);
  }
  return {joined(names, ",")};
}

constexpr std::array<std::pair<const char*, Found (*)(const Machine&)>, 5> kDiscoveries{{
    {"roce-devices", devices<LinkLayer::kRoce>},
    {"roce-gid-index", gidIndex},
    {"infiniband-devices", devices<LinkLayer::kInfiniband>},
    {"tcpxo-host-nic", tcpxoHostNic},
    {"tcpxo-gpu-nics", tcpxoGpuNics},
}};

}  // namespace

std::vector<std::string> discoveryNames() {
  std::vector<std::string> names(kDiscoveries.size());
  std::ranges::transform(kDiscoveries, names.begin(), [](const auto& entry) { return entry.first; });
  return names;
}

Found discover(const Discovered& wanted, const Machine& machine) {
  for (const auto& [name, find] : kDiscoveries) {
    if (wanted.what == name) return find(machine);
  }
  return firstPath(wanted, machine);
}

}  // namespace crossdock::tools
