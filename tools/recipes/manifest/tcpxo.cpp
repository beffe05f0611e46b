#include "recipes/manifest/pods.hpp"

#include <fmt/core.h>

#include <algorithm>

#include "common/text.hpp"

namespace crossdock::tools::manifest {
namespace {

constexpr int kTcpxoNics = 8;

Node tcpxoDaemon(const std::string& image) {
  const auto mounted = [](const char* name, const char* path) {
    return Node::map({{"name", name}, {"mountPath", path}});
  };
  const std::string start = fmt::format("chmod 755 {0} && exec {0} --num_hops=2", "/fts/entrypoint_rxdm_container.sh");
  Node daemon = Node::map({{"name", "tcpxo-daemon"}});
  setImage(daemon, image);
  daemon.set("command", Words{"/bin/sh", "-c", start});
  daemon.set("env", listOf({Node::map({{"name", "LD_LIBRARY_PATH"}, {"value", kTcpxoFolderInPod}})}));
  daemon.set("volumeMounts", listOf({mounted("tcpxo", kTcpxoFolderInPod), mounted("sys", "/hostsysfs"),
                                     mounted("proc-sys", "/hostprocsysfs")}));
  // One container without limits would cost the whole pod its guarantee.
  daemon.set("resources", guaranteed(Node::map({{"cpu", "16"}, {"memory", "32Gi"}})));
  daemon.set("securityContext",
             Node::map({{"capabilities", Node::map({{"add", Words{"NET_ADMIN", "NET_BIND_SERVICE"}}})}}));
  return daemon;
}

}  // namespace

void sourceTcpxoScript(Cluster& cluster, const std::string& folder) {
  constexpr const char* kScript = "/nccl-env-profile.sh";
  const auto isTheScript = [](const std::string& path) { return path.ends_with(kScript); };
  auto& scripts = cluster.scripts;
  if (cluster.profile.fabric == Fabric::kTcpxo && std::ranges::none_of(scripts, isTheScript))
    scripts.insert(scripts.begin(), folder + kScript);
}

Node addTcpxo(Pod& pod, const Flags& flags, int gpus) {
  if (!flags.tcpxoImage) {
    rejectInput(
        "TCPXO needs its receive daemon beside each worker; give --tcpxo-image, the tcpgpudmarxd image that Google's "
        "release notes pair with the cluster's NCCL plugin");
  }
  if (gpus != kTcpxoNics)
    rejectInput(fmt::format("TCPXO serves whole nodes, but a node is to have {}; ask for 8", counted(gpus, "GPU")));

  const auto onHost = [](const char* path) { return Node::map({{"path", path}}); };
  pod.mount(kTcpxoFolderInPod, "tcpxo", "hostPath", onHost("/home/kubernetes/bin/nvidia/lib64"));
  pod.mount(kApertureDevices, "aperture-devices", "hostPath", onHost(kApertureDevices));
  pod.addVolume("sys", "hostPath", onHost("/sys"));
  pod.addVolume("proc-sys", "hostPath", onHost("/proc/sys"));
  pod.spec().find("containers")->add(tcpxoDaemon(checkedImage({*flags.tcpxoImage, "--tcpxo-image"})));

  std::string devices = "- path: /dev/nvidiactl\n- path: /dev/nvidia-uvm\n- path: /dev/dmabuf_import_helper\n";
  Words interfaces{R"({"interfaceName":"eth0","network":"default"})"};
  for (int i = 0; i < kTcpxoNics; ++i) {
    devices += fmt::format("- path: /dev/nvidia{}\n", i);
    interfaces.push_back(fmt::format(R"({{"interfaceName":"eth{0}","network":"vpc{0}"}})", i + 1));
  }
  return Node::map({{"devices.gke.io/container.tcpxo-daemon", devices},
                    {"networking.gke.io/default-interface", "eth0"},
                    {"networking.gke.io/interfaces", '[' + joined(interfaces, ",") + ']'}});
}

}  // namespace crossdock::tools::manifest
