#include "inspect/doctor/evidence.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <fstream>

#include "common/text.hpp"

namespace crossdock::tools::doctor {
namespace {

VariableValues valuesOf(const Environment& environment) {
  VariableValues values;
  for (const auto& [name, given] : environment) values.emplace(name, given.text);
  return values;
}

Environment withConf(Environment environment, const NcclConf& conf) {
  environment.insert(conf.values.begin(), conf.values.end());
  return environment;
}

/// The rules' defaults are judged apart, as they are missing from this process.
EnvironmentRequest withoutRules(EnvironmentRequest request) {
  request.deterministic = false;
  return request;
}

Needs needsOf(const Evidence& evidence) {
  Needs needs;
  const Fabric fabric = evidence.profile ? evidence.profile->fabric : Fabric::kUnstated;
  const std::string family = providerFamily(evidence.value("CROSSDOCK_PROVIDER"));
  if (!family.empty()) {
    std::optional<Need>& need = family == "efa" ? needs.efa : family == "verbs" ? needs.verbs : needs.tcp;
    need = Need{Severity::kError, evidence.show("CROSSDOCK_PROVIDER")};
  }
  if (evidence.image && family.empty() && fabric == Fabric::kUnstated) needs.efa = Need{Severity::kError, "--image"};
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

std::map<std::string, Answer> tryLinks(const Evidence& evidence, double seconds) {
  std::map<std::string, Answer> trials;
  const Needs& needs = evidence.needs;
  if (evidence.image || evidence.libraries.libfabric.all(Field::kOffer).empty()) return trials;
  for (const auto& [family, need] : {std::pair{"efa", needs.efa}, {"verbs", needs.verbs}, {"tcp", needs.tcp}}) {
    const std::array steps{Step{Step::Kind::kTryLink, family}};
    // Providers take seconds to start on a machine with many NICs.
    if (need) trials[family] = takeSteps(steps, valuesOf(evidence.resolved.environment), 6 * seconds).front();
  }
  return trials;
}

InstalledReaders readersOf(const Libraries& libraries) {
  InstalledReaders readers;
  for (const Library& library : libraries.all) {
    if (!library.loaded() || !library.file) continue;
    const Reader reader = library.role == Role::kNccl ? Reader::kNccl
                          : library.isOfiPlugin()     ? Reader::kOfiPlugin
                                                      : Reader::kOther;
    if (reader != Reader::kOther) readers[reader].version = library.taken.version;
    for (const char* prefix : {"NCCL_", "OFI_NCCL_"}) readers[reader].names.merge(library.file->constantsFrom(prefix));
  }
  for (const std::string& name : libraries.libfabric.all(Field::kParameter))
    readers[Reader::kLibfabric].names.insert(name);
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

Evidence::Evidence(const Request& request)
    : profile(request.environment.profile),
      deterministic(request.environment.deterministic),
      image(request.image),
      machine(readMachine(request.environment.root)),
      inherited(processEnvironment()),
      resolved(resolveEnvironment(inherited, withoutRules(request.environment))),
      conf(readNcclConf(resolved.environment, machine)),
      environment(withConf(resolved.environment, conf)),
      values(valuesOf(environment)),
      needs(needsOf(*this)),
      search(values),
      libraries(
          loadLibraries({valuesOf(resolved.environment), values, search, request.libraries, request.loadSeconds})),
      trials(tryLinks(*this, request.loadSeconds)),
      problems(checkVariables(values, readersOf(libraries))),
      interpreters(askInterpreters(request.python, valuesOf(resolved.environment))) {}

std::string Evidence::show(const std::string& name) const {
  const Given& given = environment.at(name);
  return showVariable(name, given.text) + (given.origin == kUserOrigin ? "" : fmt::format(" ({})", given.origin));
}

std::optional<Version> Evidence::versionOf(Component component) const {
  const auto ofLibrary = [&](Role role) {
    const Library* library = libraries.find(role);
    return library == nullptr ? std::nullopt : library->taken.version;
  };
  switch (component) {
    case Component::kNccl:
      return ofLibrary(Role::kNccl);
    case Component::kOfiPlugin:
      return ofLibrary(Role::kNetPlugin);
    case Component::kLibfabric:
      return ofLibrary(Role::kLibfabric);
    case Component::kGdrcopy:
      return ofLibrary(Role::kGdrcopy);
    case Component::kNvshmem:
      return ofLibrary(Role::kNvshmem);
    case Component::kEfaDriver:
      return Version::parse(machine.moduleVersion("efa").value_or(""));
    case Component::kEfaInstaller:
      return efaInstallerVersion(machine);
  }
  return std::nullopt;
}

std::optional<Need> Evidence::needFor(const Library& library) const {
  if (!library.askedBy.empty())
    return Need{Severity::kError, library.role == Role::kJob ? library.askedBy : show(library.askedBy)};
  const auto byProfile = [&](Component component, const std::optional<Need>& otherwise) -> std::optional<Need> {
    const auto named = [&](const VersionFloor& floor) { return floor.component == component; };
    if (!profile || std::none_of(profile->floors.begin(), profile->floors.end(), named)) return otherwise;
    return Need{Severity::kError, "profile " + profile->name};
  };
  switch (library.role) {
    case Role::kNccl:
      if (folded(value("CROSSDOCK_PROVIDER")) == "nccl") return Need{Severity::kError, show("CROSSDOCK_PROVIDER")};
      return byProfile(Component::kNccl, needs.gin);
    case Role::kNvshmem:
      return byProfile(Component::kNvshmem, std::nullopt);
    case Role::kNetPlugin:
      // TCPXO's plugin is mounted from the node.
      if (profile && profile->fabric == Fabric::kTcpxo && !image)
        return Need{Severity::kError, "profile " + profile->name};
      return byProfile(Component::kOfiPlugin, libraries.find(Role::kNccl) == nullptr ? std::nullopt : needs.efa);
    case Role::kLibfabric:
      return byProfile(Component::kLibfabric, needs.verbs ? needs.verbs : needs.tcp ? needs.tcp : needs.efa);
    case Role::kGdrcopy:
      return byProfile(Component::kGdrcopy, needs.gdrcopy());
    default:
      return std::nullopt;
  }
}

}  // namespace crossdock::tools::doctor
