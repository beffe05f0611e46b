// The NICs, and the variables that choose among them.

#include <map>

#include "hooks/network.hpp"
#include "inspect/doctor/check.hpp"

namespace crossdock::tools::doctor {
namespace {

/// NCCL's lists: prefixes, or whole names after "=", each with an optional ":port". A leading "^" inverts the list.
class NcclList {
 public:
  explicit NcclList(std::string_view text) : excludes_(text.starts_with('^')) {
    text.remove_prefix(excludes_ ? 1 : 0);
    exact_ = text.starts_with('=');
    entries_ = splitList(text.substr(exact_ ? 1 : 0), ',');
    std::erase(entries_, "");
  }

  /// The entries that ask for something.
  [[nodiscard]] std::vector<std::string> wishes() const { return excludes_ ? std::vector<std::string>() : entries_; }

  [[nodiscard]] bool matches(const std::string& entry, const std::string& name, int port) const {
    const std::vector<std::string> parts = splitList(entry, ':');
    const bool rightPort = parts.size() < 2 || parseInteger(parts[1]).value_or(port) == port;
    return rightPort && (exact_ ? name == parts[0] : name.starts_with(parts[0]));
  }

  [[nodiscard]] bool selects(const std::string& name, int port = 1) const {
    const auto match = [&](const std::string& entry) { return matches(entry, name, port); };
    return entries_.empty() || std::ranges::any_of(entries_, match) != excludes_;
  }

 private:
  bool excludes_;
  bool exact_ = false;
  std::vector<std::string> entries_;
};

std::string portName(const RdmaPort& port) {
  return port.number == 1 ? port.device : fmt::format("{}:{}", port.device, port.number);
}

std::string listed(std::vector<std::string> names) {
  constexpr std::size_t kMost = 8;
  const std::size_t more = names.size() - std::min(names.size(), kMost);
  names.resize(names.size() - more);
  return joined(names, ", ") + (more == 0 ? "" : fmt::format(" and {} more", more));
}

/// Ports that share a trait are reported in one line.
using Groups = std::map<std::string, std::vector<std::string>>;

/// The variable that asks for this very port, or "".
std::string askedBy(const Evidence& evidence, const RdmaPort& port) {
  if (listHas(hooks::splitNames(evidence.value("CROSSDOCK_NICS")), port.device)) return "CROSSDOCK_NICS";
  for (const std::string& wish : NcclList(evidence.value("NCCL_IB_HCA")).wishes()) {
    if (wish == port.device || wish == fmt::format("{}:{}", port.device, port.number)) return "NCCL_IB_HCA";
  }
  return "";
}

bool inUse(const Evidence& evidence, const RdmaPort& port) {
  return port.active() && (!askedBy(evidence, port).empty() ||
                           NcclList(evidence.value("NCCL_IB_HCA")).selects(port.device, port.number));
}

void requirePorts(const Evidence& evidence, const std::optional<Need>& need, const std::vector<LinkLayer>& layers,
                  Result& result) {
  if (!need) return;
  const auto fits = [&](const RdmaPort& port) { return port.active() && listHas(layers, port.layer); };
  if (std::ranges::any_of(evidence.machine.rdmaPorts, fits)) return;
  result.find(need->severity,
              fmt::format("{} needs an active {} port, and this machine has none", need->by,
                          layers.size() == 1 ? nameOf(layers[0]) : "InfiniBand or RoCE"),
              "attach the devices and load their driver, or choose another profile or provider");
}

void checkPorts(const Evidence& evidence, Result& result) {
  const Needs& needs = evidence.needs;
  requirePorts(evidence, needs.efa, {LinkLayer::kEfa}, result);
  requirePorts(evidence, needs.verbs,
               needs.layer ? std::vector{*needs.layer} : std::vector{LinkLayer::kInfiniband, LinkLayer::kRoce}, result);
  if (folded(evidence.value("NCCL_NET")) == "ib") {
    // NCCL does not fall back from a network that is named.
    requirePorts(evidence, Need{Severity::kError, evidence.show("NCCL_NET")},
                 {LinkLayer::kInfiniband, LinkLayer::kRoce}, result);
  }
  if (evidence.machine.rdmaPorts.empty()) return result.skip("none in /sys/class/infiniband");

  Groups states;
  std::vector<std::string> spare;
  for (const RdmaPort& port : evidence.machine.rdmaPorts) {
    states[fmt::format("{} {}", nameOf(port.layer), port.state)].push_back(portName(port));
    if (port.active()) continue;
    if (const std::string variable = askedBy(evidence, port); !variable.empty()) {
      result.find(Severity::kError, fmt::format("{} is {}, but {} asks for it", portName(port), port.state, variable),
                  "check its cable and switch port, or take it off the list");
    } else {
      spare.push_back(portName(port));
    }
  }
  for (const auto& [state, names] : states) result.state(fmt::format("{} {}: {}", names.size(), state, listed(names)));
  const std::optional<Need> need = needs.rdma();
  if (!spare.empty()) {
    result.find(need ? Severity::kWarning : Severity::kNote, "not active: " + listed(spare),
                "check the cables and switch ports, unless these are spare");
  }
  if (!evidence.machine.has("/dev/infiniband")) {
    result.find(need ? need->severity : Severity::kNote,
                "the kernel lists RDMA devices, but /dev/infiniband is missing, so none can be opened",
                "give the container /dev/infiniband, or load the ib_uverbs module");
  }
}

void checkRates(const Evidence& evidence, Result& result) {
  std::map<LinkLayer, Groups> rates;
  std::vector<std::string> unknown;
  for (const RdmaPort& port : evidence.machine.rdmaPorts) {
    if (!inUse(evidence, port)) continue;
    (port.gigabits > 0 ? rates[port.layer][fmt::format("{} Gb/s", port.gigabits)] : unknown).push_back(portName(port));
  }
  if (rates.empty() && unknown.empty()) return result.skip("no RDMA port is in use");
  for (const auto& [layer, groups] : rates) {
    std::vector<std::string> parts;
    for (const auto& [rate, names] : groups) {
      result.state(fmt::format("{} x {} {}", names.size(), rate, nameOf(layer)));
      parts.push_back(fmt::format("{} at {}", listed(names), rate));
    }
    if (groups.size() == 1) continue;
    result.find(Severity::kWarning, "ports run at different rates: " + joined(parts, "; "),
                "check the slow ones' cables, or leave them out of NCCL_IB_HCA");
  }
  if (unknown.empty()) return;
  if (!evidence.value("NCCL_TOPO_FILE").empty()) return result.state("NCCL_TOPO_FILE stands in for " + listed(unknown));
  result.find(
      Severity::kWarning,
      fmt::format("the rate of {} reads 0, which misleads whatever sizes itself by link speed", listed(unknown)),
      "upgrade the NIC's kernel driver, or give the speeds in NCCL_TOPO_FILE");
}

void checkBonds(const Evidence& evidence, Result& result) {
  for (const Interface& bond : evidence.machine.interfaces) {
    if (bond.members.empty()) continue;
    std::vector<std::string> all, down;
    for (const Interface::Member& member : bond.members) {
      all.push_back(member.name);
      if (!member.up) down.push_back(member.name);
    }
    result.state(fmt::format("{}: {} Gb/s over {}", bond.name, static_cast<double>(bond.megabits) / 1000, listed(all)));
    if (down.empty()) continue;
    result.find(Severity::kWarning,
                fmt::format("{} has {} of {} up; down: {}", bond.name, all.size() - down.size(),
                            counted(std::ssize(all), "member"), listed(down)),
                "check the cable and switch port: the bond works, but the whole job waits for it");
  }
  if (result.facts.empty()) result.skip("no bonded interface");
}

std::string flawOfGid(const RdmaPort& port, std::int64_t index) {
  const auto gid = std::ranges::find(port.gids, index, &RoceGid::index);
  return gid == port.gids.end() ? "empty" : !gid->routable ? "link-local" : !gid->version2 ? "RoCE v1" : "";
}

void checkGids(const Evidence& evidence, Result& result) {
  const std::int64_t chosen = parseInteger(evidence.value("NCCL_IB_GID_INDEX")).value_or(-1);
  Groups best, flawed;
  std::vector<std::string> without;
  for (const RdmaPort& port : evidence.machine.portsOf(LinkLayer::kRoce)) {
    if (!inUse(evidence, port)) continue;
    const bool good = port.bestGid && port.bestGid->version2;
    (good ? best[std::to_string(port.bestGid->index)] : without).push_back(portName(port));
    if (good && chosen >= 0 && !flawOfGid(port, chosen).empty())
      flawed[flawOfGid(port, chosen)].push_back(portName(port));
  }
  if (best.empty() && without.empty()) return result.skip("no RoCE port is in use");
  for (const auto& [index, names] : best)
    result.state(fmt::format("index {} is routable RoCE v2 on {}", index, listed(names)));
  for (const auto& [flaw, names] : flawed) {
    result.find(Severity::kError,
                fmt::format("{} is {} on {}", evidence.show("NCCL_IB_GID_INDEX"), flaw, listed(names)),
                best.size() == 1 ? fmt::format("set it to {}, or unset it to let NCCL choose", best.begin()->first)
                                 : "unset it, so that NCCL chooses for each port");
  }
  if (without.empty()) return;
  // Many virtual machines have a RoCE port that nobody means to use.
  const bool wanted = chosen >= 0 || !evidence.value("NCCL_IB_HCA").empty() || evidence.needs.layer == LinkLayer::kRoce;
  result.find(
      wanted ? Severity::kError : Severity::kNote, "there is no routable RoCE v2 GID on " + listed(without),
      "give each port's interface an IP address in this network namespace, or leave the port out of NCCL_IB_HCA");
}

struct Device {
  std::string name;
  int port;
  bool up;
};

void judgeChoice(const Evidence& evidence, const std::string& variable, const std::vector<Device>& devices,
                 Result& result) {
  const std::string_view text = evidence.value(variable);
  if (text.empty()) return;
  const bool ncclForm = variable == "NCCL_SOCKET_IFNAME" || variable == "NCCL_IB_HCA";
  const NcclList list(ncclForm ? std::string(text) : '=' + joined(hooks::splitNames(text), ","));
  std::vector<std::string> selected, up;
  for (const Device& device : devices) {
    if (device.up) up.push_back(device.name);
    if (device.up && list.selects(device.name, device.port)) selected.push_back(device.name);
  }
  std::vector<std::string> absent = list.wishes();
  std::erase_if(absent, [&](const std::string& wish) {
    return std::ranges::any_of(devices, [&](const Device& each) { return list.matches(wish, each.name, each.port); });
  });
  result.state(fmt::format("{} selects {}", variable, selected.empty() ? "nothing" : listed(selected)));
  const std::string remedy = up.empty() ? "unset it, or bring the devices up" : "choose among " + listed(up);
  // Lists of interfaces may name alternatives, so that one list serves unlike machines.
  const bool alternatives = variable == "NCCL_SOCKET_IFNAME" || variable == "CROSSDOCK_IFACE";
  if (selected.empty()) {
    // Without any RDMA device, NCCL does not look at its list.
    result.find(devices.empty() ? Severity::kWarning : Severity::kError,
                evidence.show(variable) + " selects no device that is up", remedy);
  } else if (!absent.empty() && !alternatives) {
    result.find(variable == "NCCL_IB_HCA" ? Severity::kWarning : Severity::kError,
                fmt::format("{} names {}, which this machine does not have", variable, listed(absent)), remedy);
  }
}

void checkChoices(const Evidence& evidence, Result& result) {
  if (evidence.machine.interfaces.empty()) return result.skip("could not run: /sys/class/net cannot be read");
  std::vector<Device> interfaces, ports;
  std::vector<std::string> up;
  for (const Interface& each : evidence.machine.interfaces) {
    interfaces.push_back({each.name, 1, each.up});
    if (!each.up || each.local) continue;
    up.push_back(each.megabits == 0
                     ? each.name
                     : fmt::format("{} ({} Gb/s)", each.name, static_cast<double>(each.megabits) / 1000));
  }
  for (const RdmaPort& port : evidence.machine.rdmaPorts) ports.push_back({port.device, port.number, port.active()});
  result.state("up: " + (up.empty() ? "only loopback" : listed(up)));
  for (const char* variable : {"NCCL_SOCKET_IFNAME", "GLOO_SOCKET_IFNAME", "CROSSDOCK_IFACE", "NCCL_FASTRAK_IFNAME",
                               "NCCL_FASTRAK_CTRL_DEV"}) {
    judgeChoice(evidence, variable, interfaces, result);
  }
  if (parseInteger(evidence.value("NCCL_IB_DISABLE")) != 1) judgeChoice(evidence, "NCCL_IB_HCA", ports, result);
  ports.insert(ports.end(), interfaces.begin(), interfaces.end());
  judgeChoice(evidence, "CROSSDOCK_NICS", ports, result);
}

}  // namespace

std::vector<Check> networkChecks() {
  return {{"interfaces", checkChoices, Scope::kNode},
          {"rdma-ports", checkPorts, Scope::kNode},
          {"link-rates", checkRates, Scope::kNode},
          {"bonds", checkBonds, Scope::kNode},
          {"roce-gids", checkGids, Scope::kNode}};
}

}  // namespace crossdock::tools::doctor
