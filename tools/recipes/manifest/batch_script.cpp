// A Slurm batch script: the gates, and then the user's command, each as one step.

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <cctype>

#include "common/input/environment.hpp"
#include "common/text.hpp"
#include "recipes/manifest/deployment.hpp"
#include "recipes/manifest/pods.hpp"

namespace crossdock::tools::manifest {
namespace {

// Exit codes pass through srun, whereas torchrun would turn them all into 1.
constexpr std::string_view kBatchBody = R"sh(
if [[ ${{SLURM_JOB_NUM_NODES:-}} != "$nodes" ]]; then
  echo "This job has ${{SLURM_JOB_NUM_NODES:-no}} nodes, not $nodes. Submit it with sbatch, without --nodes." >&2
  exit 64
fi
{secrets}
hosts=$(scontrol show hostnames "$SLURM_JOB_NODELIST")
export MASTER_ADDR=${{hosts%%$'\n'*}} MASTER_PORT=${{MASTER_PORT:-29500}}
CROSSDOCK_TOKEN=${{CROSSDOCK_TOKEN:-$(od -An -N16 -tx1 /dev/urandom | tr -d ' \n')}}
export CROSSDOCK_TOKEN

# Gives each task the variables that torchrun would.
as_rank=$'export RANK=$SLURM_PROCID WORLD_SIZE=$SLURM_NTASKS LOCAL_RANK=$SLURM_LOCALID GROUP_RANK=$SLURM_NODEID
  exec -- "$@"'

# step NAME TASKS_PER_NODE COMMAND...
step() {{
  local status=0
  echo "== $1" >&2
  srun --nodes="$nodes" --ntasks="$((nodes * $2))" --ntasks-per-node="$2" "${{options[@]}}" \
    env "${{variables[@]}}" LOCAL_WORLD_SIZE="$2" "${{run[@]}}" bash -c "$as_rank" "$1" "${{@:3}}" || status=$?
  if ((status != 0)); then
    echo "$1 ended with status $status, so the job stops here." >&2
    exit "$status"
  fi
}}

)sh";

/// One word that bash reads as exactly `text`, on one line.
std::string bashWord(const std::string& text) {
  const auto among = [](unsigned char c, std::string_view others) {
    return std::isalnum(c) != 0 || others.find(static_cast<char>(c)) != std::string_view::npos;
  };
  if (!text.empty() && std::ranges::all_of(text, [&](char c) { return among(c, "_-./:=+@"); })) return text;
  if (std::ranges::all_of(text, [&](char c) { return among(c, "_-./:=+@ ,#^%;&|<>()[]{}*?!\""); }))
    return shellQuoted(text);
  std::string word = "$'";
  for (const unsigned char c : text) {
    const bool plain = std::isprint(c) != 0 && c != '\'' && c != '\\';
    word += plain ? std::string(1, static_cast<char>(c)) : fmt::format("\\x{:02x}", c);
  }
  return word + '\'';
}

std::string bashWords(Words words) {
  for (std::string& word : words) word = bashWord(word);
  return joined(words, " ");
}

/// Enroot wants # after the registry, where Docker has a slash. Before 4.0 it takes a digest only in the tag's place.
std::string enrootImage(std::string image) {
  const std::size_t slash = image.find('/');
  const std::string first = image.substr(0, slash);
  const bool registry = first == "localhost" || (first.find_first_of(".:") != std::string::npos && first[0] != '.');
  if (registry && slash != std::string::npos && image.find('#') == std::string::npos && !image.ends_with(".sqsh"))
    image[slash] = '#';
  if (const std::size_t digest = image.rfind("@sha256:"); digest != std::string::npos && !image.ends_with(".sqsh")) {
    const std::size_t tag = image.find_last_of(":/#", digest);
    const std::size_t end = tag != std::string::npos && image[tag] == ':' ? tag : digest;
    image.replace(end, digest + 1 - end, ":");
  }
  return image;
}

Words srunOptions(const Container& container, const Cluster& cluster, bool sharesStorage) {
  // The login node's limit on locked memory must not reach the tasks.
  Words options{"--kill-on-bad-exit=1", "--cpu-bind=none", "--mpi=none", "--propagate=NONE"};
  if (container.image.empty()) return options;
  Words mounts;
  if (sharesStorage) mounts.push_back(container.mount);
  if (cluster.usesRdma()) mounts.emplace_back("/dev/infiniband");
  if (cluster.needsGdrdrv()) mounts.emplace_back("/dev/gdrdrv");
  if (cluster.profile.fabric == Fabric::kTcpxo) mounts.insert(mounts.end(), {kTcpxoFolderOnVm, kApertureDevices});
  for (std::string& path : mounts) path = fmt::format("{0}:{0}", path);
  options.push_back("--container-image=" + enrootImage(container.image));
  if (!mounts.empty()) options.push_back("--container-mounts=" + joined(mounts, ","));
  return options;
}

std::string stepLine(std::string_view name, int tasksPerNode, const Words& command) {
  return fmt::format("step {} {} {}\n", name, tasksPerNode, bashWords(command));
}

std::string gateLines(const Cluster& cluster) {
  const bool hasGpus = cluster.instance.gpus > 0;
  Words doctor{"crossdock", "doctor", "--profile", cluster.profile.name};
  Words probe{"crossdock", "probe"};
  Words train{"python3", "-m", "crossdock.train_step"};
  const char* provider = cluster.profile.fabric == Fabric::kEfa ? "efa" : cluster.usesRdma() ? "verbs" : "tcp";
  const auto choosesNccl = [](const Assignment& each) {
    return each.name == "CROSSDOCK_PROVIDER" && folded(each.text) == "nccl";
  };
  if (hasGpus && std::ranges::any_of(cluster.profile.values, choosesNccl)) provider = "nccl";
  for (Words* gate : {&probe, &train}) {
    gate->insert(gate->end(), {"--device", hasGpus ? "cuda" : "cpu"});
    if (cluster.nodes > 1) gate->insert(gate->end(), {"--require-provider", provider});
  }
  if (!hasGpus) train.emplace_back("--tiny");
  if (cluster.deterministic) {
    for (Words* gate : {&doctor, &train}) gate->emplace_back("--deterministic");
  }
  return stepLine("doctor", 1, doctor) + stepLine("probe", cluster.ranksPerNode(), probe) +
         stepLine("train-step", cluster.ranksPerNode(), train);
}

/// Options are judged more narrowly than variables, since --eos-token and --input-key are no secrets.
bool givesSecret(const std::string& word) {
  std::string name = word.substr(0, word.find('='));
  if (name != word && isVariableName(name)) return isSecret(name, word);
  if (isSecret("", word)) return true;
  if (name == word && !word.starts_with("--")) return false;
  std::ranges::replace(name, '-', '_');
  std::ranges::replace(name, '.', '_');
  constexpr std::array kEndings{"__token",  "_hf_token", "_hub_token", "_auth_token", "_access_token",
                                "_api_key", "_password", "_secret",    "_secret_key"};
  return std::ranges::any_of(kEndings, [&](const char* ending) { return name.ends_with(ending); });
}

std::string secretLines(const Container& container) {
  std::string lines;
  for (const auto& [name, source] : container.secrets) {
    if (source.secret != "crossdock" || source.key != name)
      rejectInput(fmt::format("Slurm has no Secrets; give --secret {} alone, and export it before sbatch", name));
    lines += fmt::format(": \"${{{0}:?export it before sbatch}}\"\n", name);
  }
  return lines;
}

}  // namespace

std::string batchScript(const Flags& flags, Notes& notes) {
  if (flags.noGates && flags.command.empty()) rejectInput("--no-gates leaves nothing to run; give a command after --");
  if (std::ranges::any_of(flags.command, givesSecret))
    rejectInput("the command holds a secret, which the script would store; pass it in a variable, with --secret");
  const Container container = containerOf(flags);
  Cluster cluster = clusterOf(flags, container, notes);
  sourceTcpxoScript(cluster, kTcpxoFolderOnVm);

  const bool sharesStorage = container.weightsFolder() || flags.mount;
  std::map<std::string, std::string> values = container.variables;
  values.merge(cluster.counts());
  if (sharesStorage) values.emplace("HF_HOME", container.hubCache());
  Words variables;
  for (const auto& [name, value] : values) variables.push_back(fmt::format("{}={}", name, value));

  std::string text = fmt::format("#!/bin/bash\n# Written by crossdock {}, format 1.\n", CROSSDOCK_VERSION);
  text += fmt::format("#SBATCH --job-name={}\n#SBATCH --nodes={}\n#SBATCH --ntasks-per-node={}\n", container.name,
                      cluster.nodes, cluster.ranksPerNode());
  if (cluster.instance.gpus > 0) text += fmt::format("#SBATCH --gpus-per-node={}\n", cluster.instance.gpus);
  text += "#SBATCH --exclusive\n#SBATCH --mem=0\nset -euo pipefail\n\n";
  text += fmt::format("nodes={}\noptions=({})\nvariables=({})\nrun=({})\n", cluster.nodes,
                      bashWords(srunOptions(container, cluster, sharesStorage)), bashWords(variables),
                      bashWords(cluster.runWords()));
  // With a name, the steps share one container, and the image is unpacked once.
  if (!container.image.empty())
    text += fmt::format("options+=(\"--container-name={}-${{SLURM_JOB_ID:-}}\")\n", container.name);
  text += fmt::format(kBatchBody, fmt::arg("secrets", secretLines(container)));
  if (!flags.noGates) text += gateLines(cluster);
  if (!flags.command.empty()) text += stepLine("job", cluster.ranksPerNode(), flags.command);
  return text;
}

}  // namespace crossdock::tools::manifest
