// Variables that nothing reads, that contradict each other, or that point at nothing.

#include <filesystem>

#include "crossdock/environment.hpp"
#include "inspect/doctor/check.hpp"
#include "inspect/environment/references.hpp"

namespace crossdock::tools::doctor {
namespace {

namespace fs = std::filesystem;
using Kind = VariableProblem::Kind;

template <Kind Wanted>
void reportProblems(const Evidence& evidence, Result& result) {
  for (const VariableProblem& problem : evidence.problems) {
    if (problem.kind != Wanted) continue;
    const std::string& origin = evidence.environment.at(problem.variable).origin;
    result.find(problem.severity, problem.message + (origin == kUserOrigin ? "" : fmt::format(" (set by {})", origin)),
                problem.remedy);
  }
}

void checkNames(const Evidence& evidence, Result& result) {
  const auto count =
      std::ranges::count_if(evidence.values, [](const auto& entry) { return isTransportVariable(entry.first); });
  result.state(counted(count, "transport variable") + " set");
  reportProblems<Kind::kUnknown>(evidence, result);
}

void checkValues(const Evidence& evidence, Result& result) {
  reportProblems<Kind::kBadValue>(evidence, result);
  const auto attempt = [&](auto read, std::initializer_list<Variable> variables) {
    for (const Variable variable : variables) {
      try {
        static_cast<void>(read(variable));
      } catch (const Error& error) {
        result.find(Severity::kError, error.what(), "correct it: Crossdock refuses to start with this value");
      }
    }
  };
  attempt(readCount, {Variable::kRanksPerDomain, Variable::kThreads, Variable::kMaxSms});
  attempt(readSeconds, {Variable::kTimeout});
  attempt(readBytes, {Variable::kHeapLimit});
  const std::string_view provider = evidence.value("CROSSDOCK_PROVIDER");
  if (!provider.empty() && providerFamily(provider).empty()) {
    result.find(Severity::kError, evidence.show("CROSSDOCK_PROVIDER") + " is not a provider that Crossdock can use",
                "set it to efa, efa-direct, verbs, tcp or nccl, or unset it");
  }
}

void checkConf(const Evidence& evidence, Result& result) {
  if (evidence.conf.files.empty()) return result.skip("no such file");
  result.state(fmt::format("{} in {}", counted(std::ssize(evidence.conf.values), "variable"),
                           joined(evidence.conf.files, " and ")));
  for (const std::string& flaw : evidence.conf.flaws)
    result.find(Severity::kWarning, flaw, "write plain NAME=value lines, in ASCII with Unix line endings");
}

bool present(const Evidence& evidence, const std::string& path) {
  std::error_code failure;
  // A folder that we may not enter proves nothing.
  return fs::exists(path, failure) || failure || (path.starts_with('/') && evidence.machine.has(path));
}

/// How much it matters that the variable's path is missing, or nothing if it holds no path.
std::optional<Severity> weightOf(const Evidence& evidence, const std::string& name) {
  constexpr std::array kFiles{"NCCL_CONF_FILE", "NCCL_GRAPH_FILE", "NCCL_TOPO_FILE", "NCCL_TUNER_CONFIG_PATH"};
  constexpr std::array kMpi{"OPAL_PREFIX", "MPI_HOME", "OMPI_HOME", "PMIX_INSTALL_PREFIX", "HPCX_DIR", "HPCX_HOME"};
  constexpr std::array kLoaded{"NCCL_NET_PLUGIN", "NCCL_GIN_PLUGIN", "CROSSDOCK_LIBFABRIC", "CROSSDOCK_NCCL"};
  if (listHas(kLoaded, name) || isPathList(name) || isSecret(name)) return std::nullopt;
  if (listHas(kMpi, name)) return evidence.value("OMPI_COMM_WORLD_SIZE").empty() ? Severity::kNote : Severity::kError;
  if (name == "CUDA_HOME") return Severity::kNote;
  if (listHas(kFiles, name) || (isTransportVariable(name) && evidence.value(name).starts_with('/')))
    return Severity::kWarning;
  return std::nullopt;
}

void checkSinglePaths(const Evidence& evidence, Result& result) {
  for (const auto& [name, value] : evidence.values) {
    const auto weight = weightOf(evidence, name);

    if (!weight || value.empty() || std::ranges::count(evidence.problems, name, &VariableProblem::variable) != 0)
      continue;
    const bool output = name.ends_with("DEBUG_FILE") || name.find("_DUMP_") != std::string::npos ||
                        name == "FI_LOG_LOCATION" || name.ends_with("LOG_FILE");
    const std::string path = output ? fs::path(value).parent_path().string() : value;
    if (present(evidence, path) || (output && path.find('%') != std::string::npos)) continue;
    const bool efaMpi = name == "OPAL_PREFIX" && evidence.needs.efa;
    result.find(*weight, evidence.show(name) + (output ? " is in a folder that does not exist" : " does not exist"),
                efaMpi ? "set it to /opt/amazon/openmpi, or unset it" : "correct it, or unset it");
  }
  const std::string tuner(evidence.value("NCCL_TUNER_PLUGIN"));
  if (tuner.empty() || folded(tuner) == "none" || tuner.find('/') != std::string::npos) return;
  if (evidence.search.copiesOf(pluginFileOf(tuner, "libnccl-tuner", evidence.search)).empty()) {
    result.find(Severity::kWarning, "the loader finds no library for " + evidence.show("NCCL_TUNER_PLUGIN"),
                "add its folder to LD_LIBRARY_PATH, or unset it");
  }
}

void checkPathLists(const Evidence& evidence, Result& result) {
  // CUDA's images list folders that only some runtimes mount.
  for (const auto& [name, weight] : {std::pair{"LD_LIBRARY_PATH", Severity::kNote},
                                     {"LD_PRELOAD", Severity::kError},
                                     {"FI_PROVIDER_PATH", Severity::kWarning}}) {
    std::vector<std::string> missing = placesIn(evidence.values, name);
    std::erase_if(missing, [&](const std::string& path) {
      return path.empty() || path.find_first_of("$@") != std::string::npos || present(evidence, path) ||
             (path.find('/') == std::string::npos && !evidence.search.copiesOf(path).empty());
    });
    if (!missing.empty())
      result.find(weight, fmt::format("{} lists what does not exist: {}", name, joined(missing, ", ")),
                  "correct or remove those entries");
  }
  if (listHas(placesIn(evidence.values, "LD_LIBRARY_PATH"), "")) {
    result.find(Severity::kWarning,
                "LD_LIBRARY_PATH has an empty element, so libraries load from the working directory",
                "remove the stray colon; to prepend, write DIR${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}");
  }
}

void checkLeftovers(const Evidence& evidence, Result& result) {
  if (!evidence.needs.efa) return;
  std::vector<std::string> places = placesIn(evidence.values, "LD_LIBRARY_PATH");
  for (const auto& entry : evidence.search.cache()) places.push_back(entry.second);
  const auto leftover = std::ranges::find_if(places, [&](const std::string& path) {
    return path.find("/hpcx") != std::string::npos && present(evidence, path);
  });
  if (leftover == places.end()) return;
  result.find(
      Severity::kWarning,
      fmt::format("HPC-X is on the loader's path ({}), and its MPI, UCX and NCCL plugin do not use EFA", *leftover),
      "remove it from the image, from LD_LIBRARY_PATH and from /etc/ld.so.conf.d, and run ldconfig");
}

void checkPaths(const Evidence& evidence, Result& result) {
  checkSinglePaths(evidence, result);
  checkPathLists(evidence, result);
  checkLeftovers(evidence, result);
  if (!evidence.profile || evidence.flags.image) return;
  for (const std::string& required : evidence.profile->requiredPaths) {
    // Other checks judge these two, and know better when they are needed.
    const Needs& needs = evidence.needs;
    if ((required == "/dev/infiniband" && (needs.efa || needs.verbs)) || (required == "/dev/gdrdrv" && needs.efa))
      continue;
    const Expansion path = expandReferences(required, evidence.environment);
    if (path.missing.empty() && present(evidence, path.text)) continue;
    result.find(Severity::kError,
                fmt::format("profile {} needs {}, {}", evidence.profile->name,
                            path.missing.empty() && !path.secret ? path.text : required,
                            path.missing.empty() ? "which does not exist" : "but " + path.missing + " is unset"),
                path.missing.empty() ? "install or mount it" : "set it, or install what the profile looks for");
  }
}

}  // namespace

std::vector<Check> variableChecks() {
  return {{"unknown-variables", checkNames},
          {"inert-variables", reportProblems<Kind::kNoEffect>},
          {"conflicts", reportProblems<Kind::kConflict>},
          {"values", checkValues},
          {"nccl-conf", checkConf},
          {"paths", checkPaths}};
}

}  // namespace crossdock::tools::doctor
