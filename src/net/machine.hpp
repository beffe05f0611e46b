#pragma once

#include <netinet/in.h>
#include <sys/socket.h>

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "net/gid.hpp"
#include "net/nic_choice.hpp"

namespace crossdock::net {

/// An IP address of this machine.
struct IpAddress {
  in6_addr address{};  ///< IPv4 addresses are mapped into IPv6.
  std::string interface;
  std::string subnet;
  bool up = false;
  bool loopback = false;
};

/// The entry for a socket address, if this machine has it.
[[nodiscard]] std::optional<IpAddress> findIpAddress(const std::vector<IpAddress>& addresses, const sockaddr* wanted);
[[nodiscard]] std::vector<IpAddress> listIpAddresses();

/// What the kernel tells of NICs. Containers may hide any of it, which reads as unknown.
class Machine {
 public:
  explicit Machine(std::filesystem::path root = "/") : root_(std::move(root)) {}

  /// Describes the interface that has `ip`: everything but its place and subnet.
  [[nodiscard]] Nic describeInterface(const IpAddress& ip) const;
  /// Of a network interface; for a bond or a VLAN, of the first device beneath it.
  [[nodiscard]] std::string busAddressOfInterface(const std::string& interface) const;
  [[nodiscard]] std::string busAddressOfRdmaDevice(const std::string& device) const;
  /// The filled entries of `device` that belong to `interface`. Empty on InfiniBand.
  [[nodiscard]] std::vector<Gid> roceGids(const std::string& device, const std::string& interface) const;

 private:
  [[nodiscard]] std::vector<std::string> portsBeneath(const std::string& interface) const;
  [[nodiscard]] bool hasDefaultRoute(const std::string& interface) const;

  std::filesystem::path root_;
};

}  // namespace crossdock::net
