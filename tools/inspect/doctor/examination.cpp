#include "inspect/doctor/examination.hpp"

#include <cctype>

namespace crossdock::tools::doctor {
namespace {

bool isUnknown(const Evidence& evidence, const std::string& name) {
  return std::ranges::any_of(evidence.problems, [&](const VariableProblem& problem) {
    return problem.variable == name && problem.kind == VariableProblem::Kind::kUnknown;
  });
}

/// Checks never print a secret variable, but its value may turn up inside another, or in a library's last words.
class Censor {
 public:
  explicit Censor(const Evidence& evidence) {
    // Shorter values, such as "1" or "true", are switches, and occur everywhere.
    constexpr std::size_t kShortest = 6;
    for (const auto& [name, value] : evidence.values) {
      const bool misspelt = isUnknown(evidence, name) && isSecret(nearestVariable(name).value_or(""));
      const bool secret = misspelt || isSecret(name, value) || evidence.resolved.secrets.contains(name);
      if (secret && trimmed(value).size() >= kShortest) secrets_.emplace_back(trimmed(value));
    }
    std::ranges::sort(secrets_, [](const auto& a, const auto& b) { return a.size() > b.size(); });
  }

  [[nodiscard]] std::string operator()(std::string text) const {
    for (const std::string& secret : secrets_) {
      for (auto at = text.find(secret); at != std::string::npos; at = text.find(secret, at + kRedacted.size())) {
        text.replace(at, secret.size(), kRedacted);
      }
    }
    std::ranges::replace_if(
        text, [](unsigned char c) { return std::iscntrl(c) != 0; }, '?');
    return text;
  }

 private:
  std::vector<std::string> secrets_;
};

/// How bad it is if ranks differ in the variable, or nothing if they may.
std::optional<Severity> weightOfDifference(const std::string& name) {
  constexpr std::array kPerRank{"CROSSDOCK_NODE",       "CROSSDOCK_RENDEZVOUS", "NCCL_HOSTID",
                                "NCCL_MNNVL_CLIQUE_ID", "NCCL_PROXY_CPUSET",    "NCCL_RAS_ADDR"};
  constexpr std::array kPerNode{"DEBUG", "_LOG_", "DUMP",  "IFNAME",   "IFACE",
                                "_HCA",  "_GID_", "_NICS", "CTRL_DEV", "NET_DEVICES"};
  constexpr std::array kCollective{"CROSSDOCK_PROVIDER", "CROSSDOCK_RANKS_PER_DOMAIN",
                                   "FI_PROVIDER",        "MOE_DISPATCHER",
                                   "NCCL_ALGO",          "NCCL_BUFFSIZE",
                                   "NCCL_GIN_ENABLE",    "NCCL_GIN_TYPE",
                                   "NCCL_IB_DISABLE",    "NCCL_IB_QPS_PER_CONNECTION",
                                   "NCCL_MAX_NCHANNELS", "NCCL_MIN_NCHANNELS",
                                   "NCCL_NET",           "NCCL_NVLS_ENABLE",
                                   "NCCL_PROTO",         "NNODES",
                                   "NUM_NODES",          "NUM_OF_HYBRID_EP_RANKS_PER_NVLINK_DOMAIN",
                                   "OFI_NCCL_PROTOCOL",  "EP_EXPERTS",
                                   "EP_HIDDEN",          "EP_TOPK",
                                   "EP_NUM_QPS",         "EP_NUM_SMS"};
  if (listHas(kCollective, name)) return Severity::kError;
  if (std::ranges::count(variableRules(), name, &VariableRule::name) != 0) return Severity::kWarning;
  if (!isTransportVariable(name) || listHas(kPerRank, name) || name.ends_with("DEBUG_FILE") ||
      name.ends_with("DUMP_FILE"))
    return std::nullopt;
  const auto within = [&](std::string_view part) { return name.find(part) != std::string::npos; };
  return std::ranges::any_of(kPerNode, within) ? Severity::kNote : Severity::kWarning;
}

std::map<std::string, Trait> traitsOf(const Evidence& evidence) {
  std::map<std::string, Trait> traits;
  for (const auto& [name, value] : evidence.values) {
    const auto weight = weightOfDifference(name);
    if (!weight || isSecret(name, value) || isUnknown(evidence, name)) continue;
    traits[name] = {value.empty() ? "\"\"" : value, *weight};
  }
  traits["--deterministic"] = {evidence.flags.deterministic ? "given" : "not given", Severity::kWarning};
  if (evidence.profile) traits["--profile"] = {evidence.profile->name, Severity::kError};
  for (const Library& library : evidence.libraries.all) {
    if (!library.loaded()) continue;
    const bool speaksToPeers = library.role != Role::kGdrcopy && library.role != Role::kJob;
    traits[library.title] = {library.taken.version ? library.taken.version->text() : "present",
                             speaksToPeers ? Severity::kError : Severity::kWarning};
    traits["the path of " + library.title] = {library.taken.path, Severity::kNote};
  }

  const Machine& machine = evidence.machine;
  std::map<std::string, int> ports;
  for (const RdmaPort& port : machine.rdmaPorts) {
    if (port.active()) ++ports[fmt::format("{} Gb/s {}", port.gigabits, nameOf(port.layer))];
  }
  std::vector<std::string> parts;
  parts.reserve(ports.size());
  for (const auto& [kind, count] : ports) parts.push_back(fmt::format("{} x {}", count, kind));
  traits["the set of active RDMA ports"] = {parts.empty() ? "none" : joined(parts, " and "), Severity::kWarning};
  traits["the number of GPUs"] = {std::to_string(machine.gpus.size()), Severity::kWarning};
  traits["the machine's type"] = {machine.product.empty() ? "unknown" : machine.product, Severity::kNote};
  for (const char* module : {"nvidia", "efa", "gdrdrv", "mlx5_core"}) {
    if (const auto version = machine.moduleVersion(module)) {
      traits[fmt::format("the {} driver", module)] = {version->empty() ? "loaded" : *version, Severity::kWarning};
    }
  }
  return traits;
}

Node summaryOf(const Library& library, const Censor& censor) {
  constexpr std::array kRoles{"job", "nccl", "nvshmem", "network_plugin", "gin_plugin", "libfabric", "gdrcopy"};
  Node shadowed = Node::list();
  for (const Copy& copy : library.others) shadowed.add(censor(copy.path));
  return Node::map({{"role", kRoles.at(static_cast<std::size_t>(library.role))},
                    {"name", censor(library.name)},
                    {"loaded", library.loaded()},
                    {"version", library.taken.version ? Node(library.taken.version->text()) : Node()},
                    {"path", Node::unlessEmpty(censor(library.taken.path))},
                    {"via", Node::unlessEmpty(censor(library.taken.via))},
                    {"shadowed", shadowed}});
}

}  // namespace

ExitCode Examination::exitCode(bool strict) const {
  ExitCode exit = ExitCode::kPass;
  for (const Result& result : results) {
    for (const Finding& finding : result.findings) {
      if (finding.unverified) {
        exit = ExitCode::kInconclusive;
      } else if (finding.severity >= (strict ? Severity::kWarning : Severity::kError)) {
        return ExitCode::kFail;
      }
    }
  }
  return exit;
}

std::vector<Check> allChecks() {
  std::vector<Check> checks;
  for (const auto& some :
       {libraryChecks(), stackChecks(), networkChecks(), hostChecks(), variableChecks(), jobChecks(), pythonChecks()}) {
    checks.insert(checks.end(), some.begin(), some.end());
  }
  return checks;
}

Examination examine(const Evidence& evidence) {
  const Censor censor(evidence);
  Examination examination{.profile = evidence.profile ? censor(evidence.profile->name) : "",
                          .traits = traitsOf(evidence)};
  for (auto& [name, trait] : examination.traits) trait.value = censor(trait.value);
  for (const Library& library : evidence.libraries.all) examination.libraries.add(summaryOf(library, censor));
  for (const Check& check : allChecks()) {
    Result result{std::string(check.name)};
    try {
      if (evidence.flags.image && check.scope == Scope::kNode) {
        result.skip("--image");
      } else {
        check.run(evidence, result);
      }
    } catch (const std::exception& error) {
      result.leaveOpen(fmt::format("the check could not run: {}", error.what()),
                       "report this to Crossdock's maintainers");
    }
    for (std::string& fact : result.facts) fact = censor(fact);
    for (Finding& finding : result.findings) {
      finding.message = censor(finding.message);
      finding.remedy = censor(finding.remedy);
    }
    examination.results.push_back(std::move(result));
  }
  examination.results.push_back({std::string(kRanksCheck)});
  return examination;
}

}  // namespace crossdock::tools::doctor
