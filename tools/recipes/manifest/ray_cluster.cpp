// A KubeRay RayCluster: a head without GPUs, and one worker on each node.

#include <fmt/core.h>

#include <algorithm>

#include "common/document/document.hpp"
#include "common/text.hpp"
#include "inspect/environment/references.hpp"
#include "recipes/manifest/deployment.hpp"
#include "recipes/manifest/pods.hpp"

namespace crossdock::tools::manifest {
namespace {

constexpr const char* kPrivilegeReason =
    "the profile needs /dev/gdrdrv, which the device cgroup denies to a pod without a device plugin for it";

/// A count of `unit`, which the user may spell out.
int quantityOf(std::string_view name, const Flag& flag, std::string_view unit, int least, int fallback) {
  if (!flag) return fallback;
  const std::string digits = flag->ends_with(unit) ? flag->substr(0, flag->size() - unit.size()) : *flag;
  return static_cast<int>(Given{digits, std::string(name)}.integer(least, 1 << 20));
}

DeviceResource resourceOf(const Given& given) {
  const std::size_t equals = given.text.find('=');
  const std::string name =
      checkedWord({given.text.substr(0, equals), given.origin}, "_-./", 253, "DOMAIN/NAME[=COUNT]");
  if (splitList(name, '/').size() != 2) rejectWord(given, "DOMAIN/NAME[=COUNT]");
  if (equals == std::string::npos) return {name, 1};
  return {name, static_cast<int>(Given{given.text.substr(equals + 1), given.origin + "'s count"}.integer(1, 1024))};
}

class RayCluster {
 public:
  RayCluster(const Flags& flags, Notes& notes)
      : flags_(flags),
        notes_(notes),
        container_(containerOf(flags)),
        cluster_(clusterOf(flags, container_, notes)),
        rayVersion_(checkedWord(flagOrDefault("--ray-version", flags.rayVersion, kDefaultRayVersion), ".", 32,
                                "a version, such as 2.58.0")) {
    Instance& instance = cluster_.instance;
    if (!cluster_.usesRdma()) instance.nics = {};
    if (flags.nicResource) instance.nics = resourceOf({*flags.nicResource, "--nic-resource"});
    instance.cpus = quantityOf("--cpus", flags.cpus, "", 1, instance.cpus);
    instance.memoryGib = quantityOf("--memory", flags.memory, "Gi", 1, instance.memoryGib);
    instance.hugePagesMib = quantityOf("--huge-pages", flags.hugePages, "Mi", 0, instance.hugePagesMib);
    if (instance.hugePagesMib % 2 != 0)
      rejectInput(fmt::format("--huge-pages is {} MiB; give a multiple of 2", instance.hugePagesMib));
    if (flags.tcpxoImage && cluster_.profile.fabric != Fabric::kTcpxo)
      rejectInput(fmt::format("--tcpxo-image is of no use with profile {}; leave it out", cluster_.profile.name));
    if (container_.weightsFolder() && !flags.claim)
      notes.emplace_back("without --claim the pods share no storage: enough for the gates, but not for the recipe");
    sourceTcpxoScript(cluster_, kTcpxoFolderInPod);
    noteUnpinnedImage(container_.image, notes);
  }

  Node build() {
    Node metadata = metadataOf(flags_, container_.name);
    // KubeRay then leaves the command alone, and puts its own in KUBERAY_GEN_RAY_START_CMD.
    metadata.find("annotations")->set("ray.io/overwrite-container-cmd", "true");
    return Node::map({{"apiVersion", "ray.io/v1"},
                      {"kind", "RayCluster"},
                      {"metadata", metadata},
                      {"spec", Node::map({{"rayVersion", rayVersion_},
                                          {"enableInTreeAutoscaling", false},
                                          {"headGroupSpec", head()},
                                          {"workerGroupSpecs", listOf({workers()})}})}});
  }

 private:
  [[nodiscard]] Words startCommand(const Cluster& cluster) const {
    Words words = cluster.runWords();
    words.insert(
        words.end(),
        {"bash", "-ec",
         fmt::format(R"(have=`ray --version`; if [[ $have != *' {0}' ]]; then )"
                     R"(echo "The manifest is for Ray {0}, but the image has $have; pass --ray-version" >&2; )"
                     R"(exit 64; fi; ulimit -Sn 65536 || ulimit -Sn hard; eval "exec $KUBERAY_GEN_RAY_START_CMD")",
                     rayVersion_)});
    return words;
  }

  /// `kubectl exec` sees a pod's own variables, but not those of `crossdock run`. So the pod gets the profile's values
  /// too, except where they would overrule what the node discovers or what a script sets.
  [[nodiscard]] std::map<std::string, std::string> podVariables() const {
    std::map<std::string, std::string> values = cluster_.counts();
    values["RAY_USAGE_STATS_ENABLED"] = "0";
    const Profile& profile = cluster_.profile;
    for (const Assignment& assignment : profile.values) {
      const auto same = [&](const Discovered& wanted) { return wanted.name == assignment.name; };
      const bool dependsOnNode = !assignment.needs.empty() || !referencesIn(assignment.text).empty() ||
                                 std::ranges::any_of(profile.discoveries, same);
      if (!dependsOnNode && (cluster_.scripts.empty() || assignment.name.starts_with("CROSSDOCK_")))
        values[assignment.name] = assignment.text;
    }
    if (profile.fabric == Fabric::kEfa && cluster_.instance.hugePagesMib == 0) values["FI_EFA_USE_HUGE_PAGE"] = "0";
    return values;
  }

  static void mountSharedMemory(Pod& pod, int memoryGib) {
    const std::string size = fmt::format("{}Gi", std::max(memoryGib / 8, 1));
    pod.mount("/dev/shm", "shared-memory", "emptyDir", Node::map({{"medium", "Memory"}, {"sizeLimit", size}}));
  }

  [[nodiscard]] Node head() const {
    Cluster withoutScripts = cluster_;
    withoutScripts.scripts.clear();  // They belong to the GPU nodes.
    std::map<std::string, std::string> values = podVariables();
    values["NVIDIA_VISIBLE_DEVICES"] = "void";
    Pod pod(flags_, container_, "ray-head", startCommand(withoutScripts), values);

    const bool hasGpus = cluster_.instance.gpus > 0;
    const int memoryGib = hasGpus ? 32 : 4;
    pod.reserve(Node::map({{"cpu", hasGpus ? "8" : "1"}, {"memory", fmt::format("{}Gi", memoryGib)}}));
    mountSharedMemory(pod, memoryGib);
    pod.avoidGpuNodes();
    // NeMo-RL takes a CPU on every live node to set up its environments, and waits for ever if one has none. Without
    // GPUs, it is by their CPUs that ray_launch tells the workers from the head.
    return Node::map({{"rayStartParams", Node::map({{"num-cpus", hasGpus ? "2" : "0"}, {"num-gpus", "0"}})},
                      {"template", Node::map({{"spec", pod.spec()}})}});
  }

  [[nodiscard]] Node workerResources() const {
    const Instance& instance = cluster_.instance;
    Node resources =
        Node::map({{"cpu", std::to_string(instance.cpus)}, {"memory", fmt::format("{}Gi", instance.memoryGib)}});
    if (instance.hugePagesMib > 0) resources.set("hugepages-2Mi", fmt::format("{}Mi", instance.hugePagesMib));
    const DeviceResource gdrdrv =
        flags_.gdrdrvResource ? resourceOf({*flags_.gdrdrvResource, "--gdrdrv-resource"}) : DeviceResource{};
    for (const DeviceResource& device : {DeviceResource{"nvidia.com/gpu", instance.gpus}, instance.nics, gdrdrv}) {
      if (device.count == 0) continue;
      if (resources.find(device.name) != nullptr)
        rejectInput(fmt::format("the resource {} is asked for twice; give each device's own", device.name));
      resources.set(device.name, std::to_string(device.count));
    }
    return resources;
  }

  void placeWorker(Pod& pod) const {
    const Instance& instance = cluster_.instance;
    if (instance.gpus == 0) {
      pod.avoidGpuNodes();
    } else {
      const Node toleration = Node::map({{"key", "nvidia.com/gpu"}, {"operator", "Exists"}, {"effect", "NoSchedule"}});
      pod.spec().set("tolerations", listOf({toleration}));
      pod.spec().set("affinity", Node::map());
    }
    if (!instance.nodeLabels.empty())
      pod.requireNode(listOf({requirement("node.kubernetes.io/instance-type", "In", instance.nodeLabels)}));
    const Node selector =
        Node::map({{"matchExpressions", listOf({requirement("ray.io/node-type", "In", {"worker"})})}});
    const Node apart = Node::map({{"labelSelector", selector}, {"topologyKey", "kubernetes.io/hostname"}});
    pod.spec()
        .find("affinity")
        ->set("podAntiAffinity", Node::map({{"requiredDuringSchedulingIgnoredDuringExecution", listOf({apart})}}));
  }

  /// Returns the pod's annotations.
  Node giveDevices(Pod& pod) {
    const Fabric fabric = cluster_.profile.fabric;
    Node& security =
        pod.main().set("securityContext", Node::map({{"capabilities", Node::map({{"add", Words{"IPC_LOCK"}}})}}));
    Node annotations = Node::map();
    if (cluster_.needsGdrdrv() && !flags_.gdrdrvResource) {
      security.set("privileged", true);
      annotations.set("crossdock/privileged-because", kPrivilegeReason);
      notes_.push_back(fmt::format("the workers are privileged: {}; avoid it with --gdrdrv-resource or --profile {}",
                                   kPrivilegeReason, cluster_.instance.profile));
    }
    if (cluster_.usesRdma())
      pod.mount("/dev/infiniband", "infiniband", "hostPath", Node::map({{"path", "/dev/infiniband"}}));
    // Verbs finds its peers by the addresses of the NICs' own interfaces, which a pod's network lacks.
    if (fabric == Fabric::kRoce || fabric == Fabric::kInfiniband) {
      pod.spec().set("hostNetwork", true);
      pod.spec().set("dnsPolicy", "ClusterFirstWithHostNet");
    }
    return fabric == Fabric::kTcpxo ? addTcpxo(pod, flags_, cluster_.instance.gpus) : annotations;
  }

  Node workers() {
    const Instance& instance = cluster_.instance;
    Pod pod(flags_, container_, "ray-worker", startCommand(cluster_), podVariables());
    pod.reserve(workerResources());
    mountSharedMemory(pod, instance.memoryGib);
    placeWorker(pod);
    Node metadata = Node::map({{"labels", Node::map({{"ray.io/node-type", "worker"}})}});
    if (const Node annotations = giveDevices(pod); !annotations.children().empty())
      metadata.set("annotations", annotations);
    return Node::map({{"groupName", "workers"},
                      {"replicas", cluster_.nodes},
                      {"minReplicas", cluster_.nodes},
                      {"maxReplicas", cluster_.nodes},
                      {"rayStartParams", Node::map({{"num-cpus", std::to_string(instance.cpus)},
                                                    {"num-gpus", std::to_string(instance.gpus)}})},
                      {"template", Node::map({{"metadata", metadata}, {"spec", pod.spec()}})}});
  }

  const Flags& flags_;
  Notes& notes_;
  Container container_;
  Cluster cluster_;
  std::string rayVersion_;
};

}  // namespace

std::string rayCluster(const Flags& flags, Notes& notes) { return writeYaml(RayCluster(flags, notes).build()); }

}  // namespace crossdock::tools::manifest
