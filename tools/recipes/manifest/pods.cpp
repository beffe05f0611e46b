#include "recipes/manifest/pods.hpp"

#include <fmt/core.h>

#include "common/text.hpp"
#include "inspect/environment/formats.hpp"

namespace crossdock::tools::manifest {
namespace {

bool hasDigest(const std::string& image) { return image.find("@sha256:") != std::string::npos; }

Node variablesOf(const Container& container, std::map<std::string, std::string> values) {
  for (const auto& [name, value] : container.variables) {
    // A pod that asks for no GPU must not see those of the node's other pods.
    if (name != "NVIDIA_VISIBLE_DEVICES" || !values.contains(name)) values[name] = value;
  }
  Node list = Node::list();
  for (const auto& [name, value] : values) {
    if (!container.secrets.contains(name)) list.add(Node::map({{"name", name}, {"value", withoutExpansion(value)}}));
  }
  for (const auto& [name, source] : container.secrets) {
    const Node reference = Node::map({{"name", source.secret}, {"key", source.key}});
    list.add(Node::map({{"name", name}, {"valueFrom", Node::map({{"secretKeyRef", reference}})}}));
  }
  return list;
}

}  // namespace

Node listOf(std::initializer_list<Node> items) { return std::vector<Node>(items); }

Node metadataOf(const Flags& flags, const std::string& name) {
  Node metadata = Node::map({{"name", name}});
  if (flags.space) metadata.set("namespace", checkedName({*flags.space, "--namespace"}));
  metadata.set("annotations", Node::map({{"crossdock/format-version", "1"}, {"crossdock/version", CROSSDOCK_VERSION}}));
  return metadata;
}

Node requirement(std::string_view key, std::string_view relation, const Words& values) {
  Node node = Node::map({{"key", key}, {"operator", relation}});
  if (!values.empty()) node.set("values", values);
  return node;
}

Pod::Pod(const Flags& flags, const Container& container, std::string_view name, const Words& command,
         std::map<std::string, std::string> defaults)
    : spec_(Node::map({{"automountServiceAccountToken", false}})) {
  if (flags.pullSecret)
    spec_.set("imagePullSecrets", listOf({Node::map({{"name", checkedName({*flags.pullSecret, "--pull-secret"})}})}));
  defaults.insert({{"HF_HOME", container.hubCache()}, {"HF_HUB_DISABLE_TELEMETRY", "1"}});

  Node first = Node::map({{"name", name}});
  setImage(first, container.image);
  Node& words = first.set("command", Node::list());
  for (const std::string& word : command) words.add(withoutExpansion(word));
  first.set("env", variablesOf(container, std::move(defaults)));
  first.set("volumeMounts", Node::list());
  spec_.set("containers", listOf({first}));
  spec_.set("volumes", Node::list());

  // A claim that is not bound would leave the pod pending, and the gates store nothing.
  if (flags.claim) {
    const Node claim = Node::map({{"claimName", checkedName({*flags.claim, "--claim"})}});
    mount(container.mount, "data", "persistentVolumeClaim", claim);
  } else {
    mount(container.mount, "data", "emptyDir", Node::map());
  }
}

void Pod::reserve(const Node& resources) { main().set("resources", guaranteed(resources)); }

void Pod::addVolume(std::string_view name, std::string_view kind, const Node& source) {
  spec_.find("volumes")->add(Node::map({{"name", name}, {kind, source}}));
}

void Pod::mount(const std::string& path, std::string_view name, std::string_view kind, const Node& source) {
  Node& mounts = *main().find("volumeMounts");
  for (const Node& other : mounts.children()) {
    if (other.require("mountPath").text() == path)
      rejectInput(fmt::format("--mount is {}, which the pod needs for itself; give a folder such as /data", path));
  }
  mounts.add(Node::map({{"name", name}, {"mountPath", path}}));
  addVolume(name, kind, source);
}

void Pod::requireNode(const Node& requirements) {
  const Node terms = Node::map({{"nodeSelectorTerms", listOf({Node::map({{"matchExpressions", requirements}})})}});
  if (spec_.find("affinity") == nullptr) spec_.set("affinity", Node::map());
  spec_.find("affinity")->set("nodeAffinity", Node::map({{"requiredDuringSchedulingIgnoredDuringExecution", terms}}));
}

void Pod::avoidGpuNodes() {
  // GKE has a label of its own.
  requireNode(listOf({requirement("nvidia.com/gpu.present", "NotIn", {"true"}),
                      requirement("cloud.google.com/gke-accelerator", "DoesNotExist")}));
}

Node guaranteed(const Node& resources) { return Node::map({{"requests", resources}, {"limits", resources}}); }

void setImage(Node& container, const std::string& image) {
  if (image.starts_with('/') || image.find_first_of("#+") != std::string::npos)
    rejectInput(
        fmt::format("the image {} is in Enroot's form; for Kubernetes, give REGISTRY/NAME:TAG", inQuotes(image)));
  container.set("image", image);
  container.set("imagePullPolicy", hasDigest(image) ? "IfNotPresent" : "Always");
}

void noteUnpinnedImage(const std::string& image, Notes& notes) {
  if (hasDigest(image)) return;
  notes.push_back(
      fmt::format("{} has no digest, so pods that start at different times may differ; add @sha256:DIGEST", image));
}

}  // namespace crossdock::tools::manifest
