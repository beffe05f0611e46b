#include <memory>

#include "command.hpp"
#include "common/text.hpp"
#include "recipes/manifest/deployment.hpp"

namespace crossdock::tools::cli {
namespace {

using ManifestFlags = manifest::Flags;
using OptionList = std::vector<Option>;

OptionList containerOptions(ManifestFlags& flags, bool needsImage) {
  return {{"Job", "--image", "IMAGE", "The container image, best with its digest", &flags.image, needsImage},
          {"Job", "--recipe", "FILE", "A NeMo-RL recipe, for its nodes, GPUs and weights", &flags.recipe},
          {"Job", "--name", "NAME", "Default: crossdock", &flags.name},
          {"Job", "--mount", "PATH", "Where shared storage appears; default: /data", &flags.mount},
          {"Job", "--env", "NAME=VALUE", "A variable; may be repeated", &flags.variables},
          {"Job", "--secret", "NAME[=SECRET/KEY]", "A variable whose value stays out of the manifest; may be repeated",
           &flags.secrets}};
}

OptionList clusterOptions(ManifestFlags& flags) {
  return {{"Nodes", "--nodes", "N", "Number of nodes; default: the recipe's", &flags.nodes},
          {"Nodes", "--instance-type", "TYPE", "One of those below", &flags.instanceType, true},
          {"Nodes", "--gpus-per-node", "N", "Default: the recipe's, or the type's", &flags.gpusPerNode},
          {"Nodes", "--profile", "NAME|PATH", "A built-in profile, or a file on the nodes; default: the type's",
           &flags.profile},
          {"Nodes", "--source", "PATH", "A script on the nodes, for `crossdock run`; may be repeated", &flags.scripts},
          {"Nodes", "--deterministic", "", "Apply the determinism rules", &flags.deterministic}};
}

OptionList kubernetesOptions(ManifestFlags& flags, bool needsClaim) {
  return {{"Kubernetes", "--namespace", "NAME", "Default: kubectl's", &flags.space},
          {"Kubernetes", "--claim", "NAME", "A volume claim that all nodes can mount", &flags.claim, needsClaim},
          {"Kubernetes", "--pull-secret", "NAME", "The Secret for the image's registry", &flags.pullSecret}};
}

OptionList workerOptions(ManifestFlags& flags) {
  return {
      {"Workers", "--ray-version", "VERSION", "The image's Ray; default: that of deploy/nemo-rl", &flags.rayVersion},
      {"Workers", "--cpus", "N", "CPUs for each; default: 90", &flags.cpus},
      {"Workers", "--memory", "GIB", "Memory for each; default: 1024", &flags.memory},
      {"Workers", "--huge-pages", "MIB", "2 MiB pages for each; default: 0", &flags.hugePages},
      {"Workers", "--nic-resource", "NAME[=COUNT]", "The device plugin's name for the NICs", &flags.nicResource},
      {"Workers", "--gdrdrv-resource", "NAME", "A device plugin's name for /dev/gdrdrv, in place of privilege",
       &flags.gdrdrvResource},
      {"Workers", "--tcpxo-image", "IMAGE", "On A3 Mega, the image of TCPXO's receive daemon", &flags.tcpxoImage}};
}

std::string instancesFooter() {
  std::vector<std::vector<std::string>> rows;
  for (const auto& instance : manifest::instances())
    rows.push_back({instance.name, instance.profile, instance.summary});
  return "Instance types, and their profiles:\n" + formatTable(rows);
}

}  // namespace

Command manifestCommand() {
  const auto flags = std::make_shared<ManifestFlags>();
  const auto kind = [&](const char* name, const char* summary, const std::string& footer, manifest::Writer writer,
                        std::initializer_list<OptionList> groups) {
    Command command{name, summary, footer, {}, [=](bool /*json*/, const Publish& publish) {
                      return manifest::printManifest(name, writer, *flags, publish);
                    }};
    for (const OptionList& group : groups) command.options.insert(command.options.end(), group.begin(), group.end());
    return command;
  };

  const Command ray = kind("ray", "Print a KubeRay RayCluster", instancesFooter(), manifest::rayCluster,
                           {clusterOptions(*flags), containerOptions(*flags, true), kubernetesOptions(*flags, false),
                            workerOptions(*flags)});
  Command slurm = kind("slurm", "Print a batch script that runs the gates, and then the command after -- once per GPU",
                       instancesFooter(), manifest::batchScript,
                       {clusterOptions(*flags),
                        containerOptions(*flags, false),
                        {{"Job", "--no-gates", "", "Run only the command", &flags->noGates}}});
  slurm.passedOn = {&flags->command, "[-- COMMAND [ARGUMENT...]]"};
  const Command dataPrep =
      kind("data-prep", "Print a Kubernetes Job that stages the weights where the recipe looks for them", "",
           manifest::dataPrepJob,
           {containerOptions(*flags, true),
            kubernetesOptions(*flags, true),
            {{"Weights", "--model", "OWNER/NAME", "The model on Hugging Face; default: the recipe's", &flags->model},
             {"Weights", "--revision", "COMMIT", "The model's commit; default: its main branch", &flags->revision}}});
  return {"manifest", "Print a deployment for Kubernetes or Slurm", "", {}, {}, {}, {ray, slurm, dataPrep}};
}

}  // namespace crossdock::tools::cli
