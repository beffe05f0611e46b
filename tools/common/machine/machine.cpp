#include "common/machine/machine.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <map>
#include <set>
#include <sstream>

#include "common/text.hpp"
#include "hooks/network.hpp"
#include "hooks/system.hpp"

namespace crossdock::tools {
namespace {

namespace fs = std::filesystem;

std::string valueIn(const fs::path& file) { return std::string(trimmed(hooks::firstLine(file))); }

std::vector<std::string> namesInOrder(const fs::path& folder) {
  std::vector<std::string> names = hooks::namesIn(folder);
  std::ranges::sort(names,
                    [](const std::string& a, const std::string& b) { return strverscmp(a.c_str(), b.c_str()) < 0; });
  return names;
}

std::string driverOf(const fs::path& device) {
  std::error_code failure;
  return fs::read_symlink(device / "driver", failure).filename();
}

/// Loopback and some virtual drivers never leave the state "unknown".
bool isUp(const fs::path& interface) {
  const std::string state = valueIn(interface / "operstate");
  return state == "up" || state == "unknown" || state.empty();
}

std::vector<Interface> readInterfaces(const fs::path& root) {
  const hooks::Sysfs kernel(root);
  const fs::path folder = root / "sys/class/net";
  std::vector<Interface> interfaces;
  for (const std::string& name : namesInOrder(folder)) {
    std::error_code failure;
    if (!fs::is_directory(folder / name, failure)) continue;  // Such as the file bonding_masters.
    const hooks::Nic nic = kernel.describeInterface({.interface = name, .subnet = "", .loopback = name == "lo"});
    Interface entry{.name = name,
                    .busAddress = kernel.busAddressOfInterface(name),
                    .up = isUp(folder / name),
                    .local = nic.reach != hooks::Reach::kNetwork,

                    .defaultRoute = nic.defaultRoute,
                    .megabits = nic.megabits};
    std::istringstream members(valueIn(folder / name / "bonding/slaves"));
    for (std::string member; members >> member;) entry.members.push_back({member, isUp(folder / member)});
    interfaces.push_back(std::move(entry));
  }
  return interfaces;
}

void readGids(const fs::path& root, const fs::path& folder, RdmaPort& port) {
  std::set<std::string> interfaces;
  for (const std::string& index : hooks::namesIn(folder / "gid_attrs/ndevs")) {
    interfaces.insert(hooks::firstLine(folder / "gid_attrs/ndevs" / index));
  }
  interfaces.erase("");
  std::vector<hooks::Gid> table;
  for (const std::string& interface : interfaces) {
    std::ranges::copy(hooks::Sysfs(root).roceGids(port.device, interface), std::back_inserter(table));
  }
  std::ranges::sort(table, {}, &hooks::Gid::index);
  const auto describe = [](const hooks::Gid& gid) {
    return RoceGid{gid.index, gid.routed, hooks::isRoutable(gid.address)};
  };
  std::ranges::transform(table, std::back_inserter(port.gids), describe);
  if (std::ranges::any_of(port.gids, &RoceGid::routable)) port.bestGid = describe(hooks::chooseGid(table));
}

LinkLayer layerOf(const std::string& name, const fs::path& device, const fs::path& port) {
  const std::string layer = valueIn(port / "link_layer");
  if (driverOf(device / "device") == "efa") return LinkLayer::kEfa;
  if (layer == "InfiniBand") return LinkLayer::kInfiniband;
  // iWARP also runs on Ethernet, but has no GIDs to choose from.
  if (layer == "Ethernet")
    return valueIn(device / "node_type").ends_with("RNIC") ? LinkLayer::kOther : LinkLayer::kRoce;
  return name.starts_with("rdmap") || name.starts_with("efa") ? LinkLayer::kEfa : LinkLayer::kOther;
}

std::vector<RdmaPort> readRdmaPorts(const fs::path& root) {
  std::vector<RdmaPort> ports;
  for (const std::string& name : namesInOrder(root / "sys/class/infiniband")) {
    const fs::path device = root / "sys/class/infiniband" / name;
    for (const std::string& number : namesInOrder(device / "ports")) {
      const fs::path folder = device / "ports" / number;
      const std::string state = valueIn(folder / "state");  // "4: ACTIVE"
      const std::string rate = valueIn(folder / "rate");    // "400 Gb/sec (4X NDR)"
      RdmaPort port{.device = name,
                    .number = static_cast<int>(parseInteger(number).value_or(1)),
                    .layer = layerOf(name, device, folder),
                    .state = state.substr(state.rfind(' ') + 1),
                    .gigabits = std::max(parseReal(rate.substr(0, rate.find(' '))).value_or(0), 0.0)};
      if (port.layer == LinkLayer::kRoce) readGids(root, folder, port);
      ports.push_back(std::move(port));
    }
  }
  return ports;
}

std::vector<Gpu> readGpus(const fs::path& root) {
  std::map<std::string, Gpu> gpus;
  for (const std::string& address : hooks::namesIn(root / "sys/bus/pci/devices")) {
    const fs::path device = root / "sys/bus/pci/devices" / address;
    // Class 3 is display controllers, which leaves out NVSwitches and the GPUs' audio functions.
    if (valueIn(device / "vendor") != "0x10de" || !valueIn(device / "class").starts_with("0x03")) continue;
    gpus[address] = {.busAddress = address, .driver = driverOf(device)};
  }
  const fs::path listed = root / "proc/driver/nvidia/gpus";
  for (const std::string& address : hooks::namesIn(listed)) {
    const std::string line = valueIn(listed / address / "information");  // "Model:  NVIDIA H100 80GB HBM3"
    gpus[address] = {address, std::string(trimmed(line.substr(line.find(':') + 1))), "nvidia"};
  }
  std::vector<Gpu> result;
  result.reserve(gpus.size());
  for (auto& [address, gpu] : gpus) result.push_back(std::move(gpu));
  return result;
}

}  // namespace

std::string_view nameOf(LinkLayer layer) {
  constexpr std::array kNames{"InfiniBand", "RoCE", "EFA", "RDMA"};
  return kNames.at(static_cast<std::size_t>(layer));
}

std::string Machine::pathOf(std::string_view file) const { return fs::path(root) / fs::path(file).relative_path(); }

bool Machine::has(std::string_view file) const {
  std::error_code failure;
  return fs::exists(pathOf(file), failure);
}

std::optional<std::string> Machine::moduleVersion(std::string_view module) const {
  const std::string folder = fmt::format("/sys/module/{}", module);
  if (!has(folder)) return std::nullopt;
  return valueIn(pathOf(folder + "/version"));
}

std::vector<RdmaPort> Machine::portsOf(LinkLayer layer) const {
  std::vector<RdmaPort> ports = rdmaPorts;
  std::erase_if(ports, [&](const RdmaPort& port) { return port.layer != layer; });
  return ports;
}

std::int64_t Machine::activePorts() const { return std::ranges::count_if(rdmaPorts, &RdmaPort::active); }

Machine readMachine(const std::string& root) {
  std::error_code failure;
  if (!fs::is_directory(root, failure)) {
    rejectInput(fmt::format("the root {} is not a folder; give one that holds sys, proc and dev", inQuotes(root)));
  }
  const fs::path dmi = fs::path(root) / "sys/class/dmi/id";
  return {.root = root,
          .vendor = valueIn(dmi / "sys_vendor"),
          .product = valueIn(dmi / "product_name"),
          .interfaces = readInterfaces(root),
          .rdmaPorts = readRdmaPorts(root),
          .gpus = readGpus(root)};
}

}  // namespace crossdock::tools
