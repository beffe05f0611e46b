#pragma once

// The parts that all Kubernetes objects share.

#include <map>
#include <string>
#include <string_view>

#include "recipes/manifest/deployment.hpp"

namespace crossdock::tools::manifest {

[[nodiscard]] Node listOf(std::initializer_list<Node> items);
[[nodiscard]] Node metadataOf(const Flags& flags, const std::string& name);
/// A label's requirement, as in a selector's matchExpressions.
[[nodiscard]] Node requirement(std::string_view key, std::string_view relation, const Words& values = {});

/// A pod's spec, whose first container does the work.
class Pod {
 public:
  /// The user's variables and secrets win over `defaults`.
  Pod(const Flags& flags, const Container& container, std::string_view name, const Words& command,
      std::map<std::string, std::string> defaults);

  [[nodiscard]] Node& spec() { return spec_; }
  [[nodiscard]] Node& main() { return spec_.find("containers")->children().front(); }

  /// As both requests and limits, so that the pod is neither throttled below its share nor evicted first.
  void reserve(const Node& resources);
  void addVolume(std::string_view name, std::string_view kind, const Node& source);
  /// Adds a volume, and mounts it in the first container.
  void mount(const std::string& path, std::string_view name, std::string_view kind, const Node& source);
  void requireNode(const Node& requirements);
  void avoidGpuNodes();

 private:
  Node spec_;
};

[[nodiscard]] Node guaranteed(const Node& resources);
/// Adds the image to a container. A tag is pulled each time, since a node may hold an older image under it.
void setImage(Node& container, const std::string& image);
void noteUnpinnedImage(const std::string& image, Notes& notes);

/// Where the node's NCCL plugin lies.
inline constexpr const char* kTcpxoFolderInPod = "/usr/local/nvidia/lib64";
inline constexpr const char* kTcpxoFolderOnVm = "/var/lib/tcpxo/lib64";
inline constexpr const char* kApertureDevices = "/dev/aperture_devices";

/// The plugin insists on values that change with its release, so its own script is sourced unless another is given.
void sourceTcpxoScript(Cluster& cluster, const std::string& folder);

/// Adds the receive daemon and the plugin's volumes. Returns the annotations that give the pod its NICs and devices.
[[nodiscard]] Node addTcpxo(Pod& pod, const Flags& flags, int gpus);

}  // namespace crossdock::tools::manifest
