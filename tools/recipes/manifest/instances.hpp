#pragma once

// The kinds of node that a deployment can name.

#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "inspect/environment/profile.hpp"

namespace crossdock::tools::manifest {

/// Something that a Kubernetes device plugin hands out.
struct DeviceResource {
  std::string name{};  ///< Empty if none is needed.
  int count = 0;
};

struct Instance {
  std::string name;
  std::string summary;
  Fabric fabric;
  std::string profile;                    ///< The default.
  std::vector<std::string> nodeLabels{};  ///< Values of node.kubernetes.io/instance-type. Empty for any node.
  DeviceResource nics{};
  int hugePagesMib = 0;
  int gpus = 8;
  int cpus = 90;
  int memoryGib = 1024;
};

[[nodiscard]] std::span<const Instance> instances();

/// By its name or by its cloud's. Throws kInvalidArgument.
[[nodiscard]] const Instance& findInstance(std::string_view name);

}  // namespace crossdock::tools::manifest
