#include "inspect/doctor/evidence.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <fstream>

#include "common/text.hpp"

namespace crossdock::tools::doctor {
namespace {

/// As a profile's floors name them.
constexpr std::array<std::pair<std::string_view, Role>, 5> kLibraryComponents{{{"nccl", Role::kNccl},
                                                                               {"nvshmem", Role::kNvshmem},
                                                                               {"aws-ofi-nccl", Role::kNetPlugin},
                                                                               {"libfabric", Role::kLibfabric},
                                                                               {"gdrcopy", Role::kGdrcopy}}};

VariableValues valuesOf(const Environment& environment) {
  VariableValues values;
  for (const auto& [name, given] : environment) values.emplace(name, given.text);
  return values;
}

Environment withConf(Environment environment, const NcclConf& conf) {
  environment.insert(conf.values.begin(), conf.values.end());
  return environment;
}

Needs needsOf(const Evidence& evidence) {
  Needs needs;
  const Fabric fabric = evidence.profile ? evidence.profile->fabric : Fabric::kUnstated;
  const std::string family = providerFamily(evidence.value("CROSSDOCK_PROVIDER"));
  if (!family.empty()) {
    std::optional<Need>& need = family == "efa" ? needs.efa : family == "verbs" ? needs.verbs : needs.tcp;
    need = Need{Severity::kError, evidence.show("CROSSDOCK_PROVIDER")};
  }
  if (evidence.flags.image && family.empty() && fabric == Fabric::kUnstated)
    needs.efa = Need{Severity::kError, "--image"};
  if (fabric == Fabric::kEfa) needs.efa = Need{Severity::kError, "profile " + evidence.profile->name};
  if (fabric == Fabric::kRoce || fabric == Fabric::kInfiniband) {
    needs.verbs = Need{Severity::kError, "profile " + evidence.profile->name};
    needs.layer = fabric == Fabric::kRoce ? LinkLayer::kRoce : LinkLayer::kInfiniband;
  }
  // Images set FI_PROVIDER whatever they run on, and a job on one node does without the network.
  if (!needs.efa && providerFamily(evidence.value("FI_PROVIDER")) == "efa") {
    needs.efa = {Severity::kWarning, evidence.show("FI_PROVIDER")};
  }
  if (!needs.verbs && providerFamily(evidence.value("FI_PROVIDER")) == "verbs") {
    needs.verbs = {Severity::kWarning, evidence.show("FI_PROVIDER")};
  }
  if (!needs.efa && family.empty() && !evidence.machine.portsOf(LinkLayer::kEfa).empty()) {
    needs.efa = {Severity::kWarning, "using this machine's EFA devices"};
  }
  const std::int64_t type = parseInteger(evidence.value("NCCL_GIN_TYPE")).value_or(0);
  if (type >= 2 && type <= 5 && parseInteger(evidence.value("NCCL_GIN_ENABLE")) != 0) {
    needs.gin = {Severity::kError, evidence.show("NCCL_GIN_TYPE")};
    needs.ginType = static_cast<int>(type);
  }
  return needs;
}

InstalledReaders readersOf(const Libraries& libraries) {
  InstalledReaders readers;
  for (const Library& library : libraries.all) {
    // Other libraries hold such names as parts of their own, as PyTorch does TORCH_NCCL_HIGH_PRIORITY.
    const bool readsThem =
        library.role == Role::kNccl || library.role == Role::kNetPlugin || library.role == Role::kGinPlugin;
    if (!readsThem || !library.loaded() || !library.file) continue;
    const Reader reader = library.role == Role::kNccl ? Reader::kNccl
                          : library.isOfiPlugin()     ? Reader::kOfiPlugin
                                                      : Reader::kOther;
    if (reader != Reader::kOther) readers[reader].version = library.taken.version;
    for (const char* prefix : {"NCCL_", "OFI_NCCL_"}) readers[reader].names.merge(library.file->constantsFrom(prefix));
  }
  for (const std::string& name : libraries.libfabric.all("variable")) readers[Reader::kLibfabric].names.insert(name);
  // A library that is too old for a built-in profile is the fault of the library, and is reported as such.
  for (const Profile& profile : builtInProfiles()) {
    for (const Assignment& assignment : profile.values) readers[Reader::kOther].names.insert(assignment.name);
  }
  return readers;
}

std::optional<Version> efaInstallerVersion(const Machine& machine) {
  constexpr std::string_view kLabel = "EFA installer version:";
  std::optional<Version> version;
  std::ifstream file(machine.pathOf("/opt/amazon/efa_installed_packages"));
  for (std::string line; std::getline(file, line);) {
    const std::size_t at = line.find(kLabel);
    if (at != std::string::npos) version = Version::parse(line.substr(at + kLabel.size()));
  }
  return version;
}

}  // namespace

Evidence::Evidence(DoctorFlags given)
    : flags(std::move(given)),
      loadSeconds(flagOrDefault("--load-timeout", flags.loadTimeout, "5").seconds()),
      importSeconds(flagOrDefault("--import-timeout", flags.importTimeout, "300").seconds()),
      profile(flags.profile ? std::optional(loadProfile(*flags.profile)) : std::nullopt),
      machine(readMachine(flags.root.value_or("/"))),
      inherited(processEnvironment()),
      // Without the determinism rules, whose defaults are judged apart, as they are missing from this process.
      resolved(resolveEnvironment(inherited, {.profile = profile, .root = machine.root})),
      conf(readNcclConf(resolved.environment, machine)),
      environment(withConf(resolved.environment, conf)),
      values(valuesOf(environment)),
      needs(needsOf(*this)),
      search(values),
      libraries(loadLibraries(*this)),
      problems(checkVariables(values, readersOf(libraries))) {
  for (const auto& [family, need] : {std::pair{"efa", needs.efa}, {"verbs", needs.verbs}, {"tcp", needs.tcp}}) {
    if (!need || flags.image || !libraries.libfabric.fields.contains("offer")) continue;
    // Providers take seconds to start on a machine with many NICs.
    trials[family] = takeSteps({fmt::format("try={}", family)}, resolved.environment, 6 * loadSeconds).front();
  }
  for (const std::string& program : flags.pythons) interpreters.push_back(askInterpreter(program, *this));
}

std::string Evidence::show(const std::string& name) const {
  const Given& given = environment.at(name);
  return showVariable(name, given.text) + (given.origin == kUserOrigin ? "" : fmt::format(" ({})", given.origin));
}

std::optional<Version> Evidence::versionOf(std::string_view component) const {
  if (component == "efa-driver") return Version::parse(machine.moduleVersion("efa").value_or(""));
  if (component == "efa-installer") return efaInstallerVersion(machine);
  for (const auto& [name, role] : kLibraryComponents) {
    if (const Library* library = libraries.find(role); name == component && library != nullptr)
      return library->taken.version;
  }
  return std::nullopt;
}

std::optional<Need> Evidence::needFor(const Library& library) const {
  const Role role = library.role;
  if (!library.askedBy.empty())
    return Need{Severity::kError, role == Role::kJob ? library.askedBy : show(library.askedBy)};
  if (role == Role::kNccl && folded(value("CROSSDOCK_PROVIDER")) == "nccl")
    return Need{Severity::kError, show("CROSSDOCK_PROVIDER")};
  if (profile) {
    const auto hasFloor = [&](const auto& entry) {
      return entry.second == role && profile->floors.contains(entry.first);
    };
    // TCPXO's plugin is mounted from the node.
    const bool tcpxo = role == Role::kNetPlugin && profile->fabric == Fabric::kTcpxo && !flags.image;
    if (tcpxo || std::ranges::any_of(kLibraryComponents, hasFloor))
      return Need{Severity::kError, "profile " + profile->name};
  }
  if (role == Role::kNccl) return needs.gin;
  if (role == Role::kNetPlugin && libraries.find(Role::kNccl) != nullptr) return needs.efa;
  if (role == Role::kLibfabric) return needs.verbs ? needs.verbs : needs.tcp ? needs.tcp : needs.efa;
  return role == Role::kGdrcopy ? needs.gdrcopy() : std::nullopt;
}

}  // namespace crossdock::tools::doctor
