#include "inspect/environment/profile.hpp"

namespace crossdock::tools {
namespace {

// Interfaces that no peer can reach.
constexpr const char* kRealInterfaces = "^lo,docker,veth";
// By its bare name, the loader finds it wherever the image keeps it.
constexpr const char* kOfiPlugin = "libnccl-net-ofi.so";

Discovered ofiPluginPath(const std::string& name) {
  return {
      name,
      "path",
      {"/opt/amazon/ofi-nccl/lib/libnccl-net-ofi.so", "/opt/amazon/ofi-nccl/lib64/libnccl-net-ofi.so",
       "/opt/amazon/ofi-nccl/lib/x86_64-linux-gnu/libnccl-net-ofi.so",
       "/opt/amazon/ofi-nccl/lib/aarch64-linux-gnu/libnccl-net-ofi.so", "/opt/aws-ofi-nccl/lib/libnccl-net-ofi.so"}};
}

Profile awsEfa() {
  return {.name = "aws-efa",
          .summary = "AWS EFA; NCCL's GPU-initiated transfers go through a CPU proxy",
          .fabric = Fabric::kEfa,
          .values = {{"CROSSDOCK_PROVIDER", "efa"},
                     {"FI_PROVIDER", "efa"},
                     {"FI_EFA_FORK_SAFE", "1"},
                     {"FI_EFA_ENABLE_SHM_TRANSFER", "0"},
                     {"NCCL_GIN_ENABLE", "1"},
                     {"NCCL_GIN_TYPE", "2"},
                     {"NCCL_NET_PLUGIN", kOfiPlugin},
                     {"NCCL_SOCKET_IFNAME", kRealInterfaces}},
          .discoveries = {ofiPluginPath("NCCL_NET_PLUGIN")},
          .floors = {{"nccl", {{2, 30, 4}}},
                     {"libfabric", {{2, 4, 0}}},
                     {"gdrcopy", {{2, 5, 0}}},
                     {"efa-installer", {{1, 48, 0}}}},
          .requiredPaths = {"/dev/infiniband", "/dev/gdrdrv"}};
}

/// Only DeepEP's kernels need GIN, and with it a recent NCCL and the host's gdrdrv.
Profile awsEfaNoGin() {
  Profile profile = awsEfa();
  profile.name = "aws-efa-nogin";
  profile.summary = "AWS EFA without NCCL's GPU-initiated transfers, which Crossdock does not use";
  std::erase_if(profile.values, [](const Assignment& value) { return value.name.starts_with("NCCL_GIN_"); });
  profile.floors = {{"libfabric", {{2, 4, 0}}}, {"efa-installer", {{1, 48, 0}}}};
  profile.requiredPaths = {"/dev/infiniband"};
  return profile;
}

Profile awsEfaGda() {
  return {.name = "aws-efa-gda",
          .summary = "AWS EFA; NCCL's GPU-initiated transfers are posted by the GPU itself",
          .fabric = Fabric::kEfa,
          .values = {{"CROSSDOCK_PROVIDER", "efa"},
                     {"FI_PROVIDER", "efa"},
                     {"NCCL_GIN_TYPE", "5"},
                     {"NCCL_SYM_GIN_KERNELS_ENABLE", "0"},
                     {"NCCL_NET_PLUGIN", kOfiPlugin},
                     {"NCCL_GIN_PLUGIN", kOfiPlugin},
                     {"NCCL_SOCKET_IFNAME", kRealInterfaces}},
          // Or the older NCCL inside PyTorch's wheel is loaded first.
          .prepends = {{"LD_PRELOAD", "${NCCL_HOME}/lib/libnccl.so.2"}},
          .discoveries = {ofiPluginPath("NCCL_NET_PLUGIN"), ofiPluginPath("NCCL_GIN_PLUGIN")},
          .floors = {{"nccl", {{2, 31, 2}}},
                     {"aws-ofi-nccl", {{1, 21, 0}}},
                     {"libfabric", {{2, 6, 0}}},
                     {"gdrcopy", {{2, 5, 0}}},
                     {"efa-driver", {{3, 3, 0}}},
                     {"efa-installer", {{1, 50, 0}}}},
          .requiredPaths = {"/dev/infiniband", "/dev/gdrdrv"},
          .instanceTypes = {"p5en", "p6-b200", "p6-b300"}};
}

Profile gcpTcpxo() {
  return {
      .name = "gcp-tcpxo",
      .summary = "Google Cloud A3 Mega; NCCL uses GPUDirect-TCPXO, and Crossdock uses NCCL",
      .fabric = Fabric::kTcpxo,
      .values = {{"CROSSDOCK_PROVIDER", "nccl"},
                 {"NCCL_BUFFSIZE", "8388608"},
                 {"NCCL_CROSS_NIC", "0"},
                 {"NCCL_MIN_NCHANNELS", "4"},
                 {"NCCL_NET_GDR_LEVEL", "PIX"},
                 {"NCCL_NVLSTREE_MAX_CHUNKSIZE", "131072"},
                 {"NCCL_P2P_NET_CHUNKSIZE", "524288"},
                 {"NCCL_P2P_NVL_CHUNKSIZE", "1048576"},
                 {"NCCL_P2P_PCI_CHUNKSIZE", "524288"},
                 {"NCCL_PROTO", "Simple,LL128"},
                 {"NCCL_FASTRAK_ENABLE_CONTROL_CHANNEL", "0"},
                 {"NCCL_FASTRAK_ENABLE_HOTPATH_LOGGING", "0"},
                 {"NCCL_FASTRAK_NUM_FLOWS", "2"},
                 {"NCCL_FASTRAK_PLUGIN_ACCEPT_TIMEOUT_MS", "600000"},
                 {"NCCL_FASTRAK_USE_LLCM", "1"},
                 {"NCCL_FASTRAK_USE_SNAP", "1"},
                 {"NCCL_TUNER_PLUGIN", "libnccl-tuner.so", "NCCL_LIB_DIR"},
                 {"NCCL_TUNER_CONFIG_PATH", "${NCCL_LIB_DIR}/a3plus_tuner_config.textproto"},
                 {"NCCL_SHIMNET_GUEST_CONFIG_CHECKER_CONFIG_FILE", "${NCCL_LIB_DIR}/a3plus_guest_config.textproto"}},
      .prepends = {{"LD_LIBRARY_PATH", "${NCCL_LIB_DIR}"}},
      .discoveries = {{"NCCL_LIB_DIR",
                       "folder",
                       {"/var/lib/tcpxo/lib64/a3plus_guest_config.textproto",
                        "/usr/local/nvidia/lib64/a3plus_guest_config.textproto"}},
                      {"NCCL_FASTRAK_LLCM_DEVICE_DIRECTORY", "path", {"/dev/aperture_devices"}},
                      {"NCCL_FASTRAK_IFNAME", "tcpxo-gpu-nics"},
                      {"NCCL_FASTRAK_CTRL_DEV", "tcpxo-host-nic"},
                      {"NCCL_SOCKET_IFNAME", "tcpxo-host-nic"}},
      .requiredPaths = {"${NCCL_LIB_DIR}"}};
}

Profile roce() {
  return {.name = "roce",
          .summary = "RDMA over Converged Ethernet",
          .fabric = Fabric::kRoce,
          .values = {{"CROSSDOCK_PROVIDER", "verbs"},
                     // Several queue pairs spread a connection over a routed network's paths.
                     {"NCCL_IB_QPS_PER_CONNECTION", "8"},
                     {"NCCL_IB_RETRY_CNT", "7"},
                     {"NCCL_IB_TIMEOUT", "23"},
                     {"NCCL_SOCKET_IFNAME", kRealInterfaces}},
          .discoveries = {{"NCCL_IB_HCA", "roce-devices"}, {"NCCL_IB_GID_INDEX", "roce-gid-index"}},
          .requiredPaths = {"/dev/infiniband"}};
}

Profile infiniband() {
  return {.name = "infiniband",
          .summary = "InfiniBand",
          .fabric = Fabric::kInfiniband,
          .values = {{"CROSSDOCK_PROVIDER", "verbs"}, {"NCCL_SOCKET_IFNAME", kRealInterfaces}},
          .discoveries = {{"NCCL_IB_HCA", "infiniband-devices"}},
          .requiredPaths = {"/dev/infiniband"}};
}

Profile tcp() {
  return {.name = "tcp",
          .summary = "Plain TCP, even where there is something faster",
          .fabric = Fabric::kTcp,
          .values = {{"CROSSDOCK_PROVIDER", "tcp"}, {"NCCL_IB_DISABLE", "1"}, {"NCCL_NET", "Socket"}}};
}

}  // namespace

std::span<const Profile> builtInProfiles() {
  static const std::vector<Profile> profiles{awsEfa(), awsEfaGda(),  awsEfaNoGin(), gcpTcpxo(),
                                             roce(),   infiniband(), tcp()};
  return profiles;
}

}  // namespace crossdock::tools
