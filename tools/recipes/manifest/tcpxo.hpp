#pragma once

// What Google's TCPXO asks of a job on A3 Mega.

#include <string>

#include "recipes/manifest/pods.hpp"

namespace crossdock::tools::manifest {

/// Where the node's NCCL plugin lies.
inline constexpr const char* kTcpxoFolderInPod = "/usr/local/nvidia/lib64";
inline constexpr const char* kTcpxoFolderOnVm = "/var/lib/tcpxo/lib64";
inline constexpr const char* kApertureDevices = "/dev/aperture_devices";

/// The plugin insists on values that change with its release, so its own script is sourced unless another is given.
void sourceTcpxoScript(Cluster& cluster, const std::string& folder);

/// Adds the receive daemon and the plugin's volumes. Returns the annotations that give the pod its NICs and devices.
[[nodiscard]] Node addTcpxo(Pod& pod, const Flags& flags, int gpus);

}  // namespace crossdock::tools::manifest
