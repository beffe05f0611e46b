#include "recipes/manifest/deployment.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <cctype>
#include <filesystem>

#include "common/determinism/rules.hpp"
#include "common/document/document.hpp"
#include "common/input/environment.hpp"
#include "common/report.hpp"
#include "common/text.hpp"
#include "common/variables/variables.hpp"
#include "recipes/layout/recipe.hpp"

namespace crossdock::tools::manifest {
namespace {

constexpr int kMostNodes = 4096;
constexpr int kMostGpusPerNode = 72;
constexpr std::size_t kLongestPath = 1024;
// KubeRay adds to a cluster's name, and cuts the result short at 63.
constexpr std::size_t kLongestClusterName = 40;

bool isAlphanumeric(unsigned char c) { return std::isalnum(c) != 0; }

/// Without "..", doubled slashes or a slash at the end.
std::string normalPath(const std::string& path) {
  std::string normal = std::filesystem::path(path).lexically_normal();
  if (normal.ends_with('/')) normal.pop_back();
  return normal;
}

std::string checkedPath(const Given& given) {
  constexpr std::string_view kWanted = "an absolute path on the nodes, of letters, digits and _ - . /";
  std::string path = normalPath(checkedWord(given, "_-./", kLongestPath, kWanted));
  if (!path.starts_with('/')) rejectWord(given, kWanted);
  return path;
}

/// The name before the equals sign. Messages leave out the rest, which may be a secret.
std::string newVariable(const Container& container, std::string_view flag, const std::string& word) {
  constexpr std::array kOwn{"NNODES",     "NUM_NODES",  "GPUS_PER_NODE",    "RANK",
                            "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "GROUP_RANK"};
  std::string name = word.substr(0, word.find('='));
  // Tokens such as hf_aB3 are valid names, and would be stored as such.
  if (name == word && std::ranges::any_of(name, [](char c) { return c >= 'a' && c <= 'z'; }))
    rejectInput(fmt::format("{} takes a variable's name in capitals, never a secret's value", flag));
  if (!isVariableName(name))
    rejectInput(fmt::format("{} must start with a variable's name: letters, digits and underscores", flag));
  if (std::ranges::find(kOwn, name) != kOwn.end())
    rejectInput(fmt::format("{} cannot set {}, which follows from --nodes and --gpus-per-node", flag, name));
  if (container.variables.contains(name) || container.secrets.contains(name))
    rejectInput(fmt::format("{} gives {} a second time; give it once", flag, name));
  return name;
}

void addVariable(Container& container, const std::string& word) {
  if (word.find('=') == std::string::npos)
    rejectInput("--env lacks a value; write NAME=VALUE, since this machine's own variables are never read");
  const std::string name = newVariable(container, "--env", word);
  const std::string value = word.substr(name.size() + 1);
  if (isSecret(name, value))
    rejectInput(fmt::format("--env would write the secret {0} into the manifest; give --secret {0} instead", name));
  if (parseJson(writeJson(value), Place::of("--env")).text() != value)
    rejectInput(fmt::format("--env gives {} a value that is not UTF-8", name));
  container.variables[name] = value;
}

void addSecret(Container& container, const std::string& word) {
  const std::string name = newVariable(container, "--secret", word);
  SecretKey source{"crossdock", name};
  if (word != name) {
    // With the slash required, a token that was pasted here by mistake is neither taken for a name nor echoed.
    const Words parts = splitList(word.substr(name.size() + 1), '/');
    const auto isName = [](const std::string& part) {
      return !part.empty() &&
             std::ranges::all_of(part, [](char c) { return isAlphanumeric(c) || c == '-' || c == '_' || c == '.'; });
    };
    if (parts.size() != 2 || !isName(parts[0]) || !isName(parts[1]))
      rejectInput(
          fmt::format("--secret says where a value is kept, not what it is; write {0} or {0}=SECRET/KEY", name));
    source = {checkedName({parts[0], "the Secret in --secret " + name}), parts[1]};
  }
  container.secrets[name] = source;
}

/// From the flag or the recipe, which must agree.
std::optional<int> countOf(const std::optional<Given>& flag, const Node* inRecipe, int most) {
  const auto stated = inRecipe == nullptr ? std::nullopt : std::optional<int>(inRecipe->integer(1, most));
  if (!flag) return stated;
  const int count = static_cast<int>(flag->integer(1, most));
  if (stated && *stated != count) {
    inRecipe->reject(fmt::format("{} is {}, but {} is {}; make them equal, or leave out the flag", inRecipe->key(),
                                 *stated, flag->origin, count));
  }
  return count;
}

Profile profileFor(const Instance& instance, const std::string& name) {
  if (name.starts_with('/')) return {.name = checkedPath({name, "--profile"}), .fabric = instance.fabric};
  const auto runsHere = [&](const Profile& profile) {
    const Words& types = profile.instanceTypes;
    return (profile.fabric == instance.fabric || profile.fabric == Fabric::kTcp) &&
           (types.empty() || std::ranges::find(types, instance.name) != types.end());
  };
  Words fitting;
  for (const Profile& profile : builtInProfiles()) {
    if (!runsHere(profile)) continue;
    if (folded(profile.name) == folded(name)) return profile;
    fitting.push_back(profile.name);
  }
  rejectInput(fmt::format("--profile is {}; for {}, give one of {}, or the absolute path of a file on the nodes",
                          inQuotes(name), instance.name, joined(fitting, ", ")));
}

/// What doctor and `crossdock run` would say of the variables, said before any node is booked.
void judgeVariables(const Container& container, const Cluster& cluster, Notes& notes) {
  VariableValues values = container.variables;
  for (const Assignment& assignment : cluster.profile.values) values.emplace(assignment.name, assignment.text);
  for (const VariableProblem& problem : checkVariables(values))
    notes.push_back(fmt::format("{}; {}", problem.message, problem.remedy));
  if (!cluster.deterministic) return;
  Environment given;
  for (const auto& [name, value] : container.variables) given[name] = {value, "--env"};
  const std::vector<Violation> violations = variableViolations(given);
  if (!violations.empty()) rejectInput(describeViolations(violations));
}

}  // namespace

void rejectWord(const Given& given, std::string_view wanted) {
  rejectInput(fmt::format("{} is {}; give {}", given.origin, inQuotes(printable("", given.text)), wanted));
}

std::string checkedWord(const Given& given, std::string_view others, std::size_t longest, std::string_view wanted) {
  const auto allowed = [&](char c) { return isAlphanumeric(c) || others.find(c) != std::string_view::npos; };
  const std::string& text = given.text;
  if (!text.empty() && text.size() <= longest && std::ranges::all_of(text, allowed)) return text;
  rejectWord(given, wanted);
}

std::string checkedName(const Given& given, std::size_t longest) {
  const std::string wanted = fmt::format("up to {} small letters, digits and inner dashes", longest);
  std::string name = checkedWord(given, "-", longest, wanted);
  const auto capital = [](unsigned char c) { return std::isupper(c) != 0; };
  if (name.starts_with('-') || name.ends_with('-') || std::ranges::any_of(name, capital)) rejectWord(given, wanted);
  return name;
}

std::string checkedImage(const Given& given) {
  if (isSecret("", given.text))
    rejectInput(given.origin + " holds credentials; leave them out, and give them to the cluster as a pull secret");
  return checkedWord(given, "_-./:@#+", kLongestPath, "an image, such as registry.example.com/nemo-rl:1.0.0");
}

const Node* Container::fromRecipe(std::string_view path) const {
  const Node* value = recipe ? recipe->findPath(path) : nullptr;
  if (value == nullptr || value->isNull()) return nullptr;
  if (value->scalar().find("${") != std::string::npos)
    value->reject(fmt::format("{} is a reference, which only the job can resolve; write the value itself", path));
  return value;
}

std::optional<std::string> Container::weightsFolder() const {
  const Node* model = fromRecipe("policy.model_name");
  if (model == nullptr || !model->text().starts_with('/')) return std::nullopt;
  std::string folder = normalPath(model->text());
  if (!folder.starts_with(mount + '/')) {
    model->reject(fmt::format("the weights are at {}, outside the shared storage at {}; change the path, or --mount",
                              inQuotes(folder), mount));
  }
  return folder;
}

bool Cluster::usesRdma() const {
  return profile.fabric == Fabric::kEfa || profile.fabric == Fabric::kRoce || profile.fabric == Fabric::kInfiniband;
}

bool Cluster::needsGdrdrv() const {
  const Words& paths = profile.requiredPaths;
  return std::ranges::find(paths, "/dev/gdrdrv") != paths.end();
}

std::map<std::string, std::string> Cluster::counts() const {
  std::map<std::string, std::string> values{{"NNODES", std::to_string(nodes)}};
  if (instance.gpus > 0) values["GPUS_PER_NODE"] = std::to_string(instance.gpus);
  return values;
}

Words Cluster::runWords() const {
  Words words{"crossdock", "run", "--profile", profile.name};
  for (const std::string& script : scripts) words.insert(words.end(), {"--source", script});
  if (deterministic) words.emplace_back("--deterministic");
  words.emplace_back("--");
  return words;
}

Container containerOf(const Flags& flags) {
  Container container{.name = checkedName(flagOrDefault("--name", flags.name, "crossdock"), kLongestClusterName),
                      .image = flags.image ? checkedImage({*flags.image, "--image"}) : "",
                      .mount = checkedPath(flagOrDefault("--mount", flags.mount, "/data"))};
  for (const std::string& word : flags.variables) addVariable(container, word);
  for (const std::string& word : flags.secrets) addSecret(container, word);
  if (!flags.recipe) return container;
  container.recipe = withInherited(readYaml(*flags.recipe), *flags.recipe);
  if (container.fromRecipe("policy.model_name") == nullptr)
    container.recipe->reject("there is no policy.model_name; give a NeMo-RL recipe that names its model");
  return container;
}

Cluster clusterOf(const Flags& flags, const Container& container, Notes& notes) {
  Cluster cluster{.instance = findInstance(flags.instanceType.value_or("")), .deterministic = flags.deterministic};
  Instance& instance = cluster.instance;

  const auto nodes = countOf(fromFlag("--nodes", flags.nodes), container.fromRecipe("cluster.num_nodes"), kMostNodes);
  if (!nodes) rejectInput("the number of nodes is unknown; give --nodes, or a --recipe that has cluster.num_nodes");
  cluster.nodes = *nodes;
  const auto gpus = countOf(fromFlag("--gpus-per-node", flags.gpusPerNode),
                            container.fromRecipe("cluster.gpus_per_node"), kMostGpusPerNode);
  const bool fixedSize = !instance.nodeLabels.empty() || instance.gpus == 0;
  if (gpus && *gpus > instance.gpus && fixedSize) {
    rejectInput(fmt::format("a node is to have {}, but {} has {}; ask for fewer, or for another --instance-type",
                            counted(*gpus, "GPU"), instance.name, instance.gpus));
  }
  instance.gpus = gpus.value_or(instance.gpus);

  cluster.profile = profileFor(instance, flags.profile.value_or(instance.profile));
  for (const std::string& script : flags.scripts) cluster.scripts.push_back(checkedPath({script, "--source"}));
  judgeVariables(container, cluster, notes);
  return cluster;
}

ExitCode printManifest(std::string_view kind, Writer writer, const Flags& flags, const Publish& publish) {
  Notes notes;
  const std::string text = writer(flags, notes);
  for (const std::string& note : notes) say(note);
  Node report = reportHead("manifest " + std::string(kind), ExitCode::kPass);
  report.set("manifest", text);
  report.set("notes", notes);
  publish({ExitCode::kPass, text, writeJson(report)});
  return ExitCode::kPass;
}

}  // namespace crossdock::tools::manifest
