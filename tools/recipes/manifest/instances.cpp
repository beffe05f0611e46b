#include "recipes/manifest/deployment.hpp"

#include <fmt/core.h>

#include <algorithm>

#include "common/text.hpp"

namespace crossdock::tools::manifest {
namespace {

Instance awsInstance(const std::string& family, const std::string& gpu, int nics) {
  return {.name = family,
          .summary = fmt::format("AWS {}.48xlarge: 8 {}, {} EFA devices", family, gpu, nics),
          .fabric = Fabric::kEfa,
          .profile = "aws-efa-nogin",
          // HyperPod's nodes have the prefix.
          .nodeLabels = {family + ".48xlarge", "ml." + family + ".48xlarge"},
          .nics = {"vpc.amazonaws.com/efa", nics}};
}

Instance rdmaInstance(const std::string& name, const std::string& network, Fabric fabric) {
  return {.name = name,
          .summary = "any node with 8 GPUs and " + network,
          .fabric = fabric,
          .profile = name,
          // One unit of the shared device plugin's resource gives a pod all of the node's devices.
          .nics = {"rdma/rdma_shared_device_a", 1}};
}

}  // namespace

std::span<const Instance> instances() {
  static const std::vector<Instance> all{
      awsInstance("p5", "H100", 32),
      awsInstance("p5en", "H200", 16),
      {.name = "a3-mega",
       .summary = "Google Cloud a3-megagpu-8g: 8 H100, TCPXO",
       .fabric = Fabric::kTcpxo,
       .profile = "gcp-tcpxo",
       .nodeLabels = {"a3-megagpu-8g"}},
      rdmaInstance("roce", "RoCE", Fabric::kRoce),
      rdmaInstance("infiniband", "InfiniBand", Fabric::kInfiniband),
      {.name = "cpu",
       .summary = "any node, without GPUs, for a rehearsal over TCP",
       .fabric = Fabric::kTcp,
       .profile = "tcp",
       .gpus = 0,
       .cpus = 2,
       .memoryGib = 8},
  };
  return all;
}

const Instance& findInstance(std::string_view name) {
  const auto spelt = [&](const std::string& known) { return folded(known) == folded(name); };
  std::vector<std::string> names;
  for (const Instance& instance : instances()) {
    if (spelt(instance.name) || std::ranges::any_of(instance.nodeLabels, spelt)) return instance;
    names.push_back(instance.name);
  }
  rejectInput(fmt::format("--instance-type is {}; give one of {}", inQuotes(name), joined(names, ", ")));
}

}  // namespace crossdock::tools::manifest
