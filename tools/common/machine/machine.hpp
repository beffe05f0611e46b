#pragma once

// What a machine's own files say about it: sysfs, procfs and /dev. Nothing here opens a socket.

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace crossdock::tools {

/// An entry of /sys/class/net.
struct Interface {
  struct Member {
    std::string name;
    bool up = false;
  };

  std::string name;
  std::string busAddress{};  ///< Such as "0000:06:00.0"; for a bond or a VLAN, of the first device beneath it.
  bool up = false;
  bool local = false;  ///< Loopback, or a container runtime's: it does not leave the machine.

  bool defaultRoute = false;
  std::uint64_t megabits = 0;  ///< Per second, over all members; 0 if unknown.

  std::vector<Member> members{};  ///< Of a bond.
};

/// A filled entry of a RoCE port's table of addresses.
struct RoceGid {
  int index = 0;

  bool version2 = false;
  bool routable = false;  ///< Not link-local.
};

enum class LinkLayer : std::uint8_t { kInfiniband, kRoce, kEfa, kOther };
/// "InfiniBand", "RoCE", "EFA" or "RDMA".
[[nodiscard]] std::string_view nameOf(LinkLayer layer);

/// A port of a device in /sys/class/infiniband. Most devices have one.
struct RdmaPort {
  std::string device;
  int number = 1;
  LinkLayer layer = LinkLayer::kOther;
  std::string state{};               ///< Such as "ACTIVE" or "DOWN".
  double gigabits = 0;               ///< Per second; 0 if unknown.
  std::vector<RoceGid> gids{};       ///< Only RoCE has any.
  std::optional<RoceGid> bestGid{};  ///< Routable; RoCE v2 before v1, then IPv4 before IPv6.

  [[nodiscard]] bool active() const { return state == "ACTIVE"; }
};

/// An NVIDIA GPU on the PCI bus, or one that the driver lists.
struct Gpu {
  std::string busAddress;
  std::string model{};   ///< Empty without the driver.
  std::string driver{};  ///< The kernel driver that holds it, such as "nvidia" or "vfio-pci".
};

/// Containers may hide any of this, which reads as empty. Lists are sorted by name, with mlx5_2 before mlx5_10.
struct Machine {
  std::string root = "/";
  std::string vendor{};   ///< From DMI, such as "Amazon EC2".
  std::string product{};  ///< From DMI; on AWS the instance type, such as "p5.48xlarge".
  std::vector<Interface> interfaces{};
  std::vector<RdmaPort> rdmaPorts{};
  std::vector<Gpu> gpus{};

  /// Where `file`, an absolute path, lies under the root.
  [[nodiscard]] std::string pathOf(std::string_view file) const;
  [[nodiscard]] bool has(std::string_view file) const;
  /// Nothing if the kernel module is not loaded, and "" if it does not tell its version.
  [[nodiscard]] std::optional<std::string> moduleVersion(std::string_view module) const;
  [[nodiscard]] std::vector<RdmaPort> portsOf(LinkLayer layer) const;
  [[nodiscard]] std::int64_t activePorts() const;
};

/// `root` holds sys, proc and dev: "/", a host's mount in a container, or a copy. Throws kInvalidArgument if it is no
/// folder.
[[nodiscard]] Machine readMachine(const std::string& root = "/");

}  // namespace crossdock::tools
