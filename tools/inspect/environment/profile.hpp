#pragma once

// What a kind of cluster needs. A profile is plain data, the same on every machine; resolve.hpp applies it to a node.

#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "common/version.hpp"

namespace crossdock::tools {

/// In `text`, ${NAME} stands for another variable's value on the node, and $$ for a dollar sign. Where that variable
/// is unset, the assignment is left out.
struct Assignment {
  std::string name;
  std::string text;
  std::string needs{};  ///< A further variable without which it is left out.
};

enum class Discovery : std::uint8_t {
  kFirstPath,          ///< The first of the candidates that exists.
  kFolderOfFirstPath,  ///< The folder that holds it.
  kRoceDevices,        ///< The active RoCE devices, in NCCL's form: "=mlx5_0,mlx5_1".
  kRoceGidIndex,       ///< The index of a routable RoCE v2 GID that all of those have.
  kInfinibandDevices,  ///< The active InfiniBand devices, in the same form.
  kTcpxoHostNic,
  kTcpxoGpuNics,
};

/// A variable whose value only the node knows.
struct Discovered {
  std::string name;
  Discovery what;
  std::vector<std::string> candidates{};
};

enum class Component : std::uint8_t { kNccl, kOfiPlugin, kLibfabric, kGdrcopy, kEfaDriver, kEfaInstaller, kNvshmem };

struct VersionFloor {
  Component component;
  Version version;  ///< The oldest that works.
};

enum class Fabric : std::uint8_t { kUnstated, kEfa, kTcpxo, kRoce, kInfiniband, kTcp };

struct Profile {
  std::string name;  ///< A user's profile that states none goes by its path.
  std::string summary{};
  Fabric fabric = Fabric::kUnstated;
  std::vector<Assignment> values{};
  std::vector<Assignment> prepends{};     ///< Put in front of a path list.
  std::vector<Discovered> discoveries{};  ///< What is found takes the place of a value of the same name.
  std::vector<VersionFloor> floors{};
  std::vector<std::string> requiredPaths{};  ///< These may hold ${NAME} too.
  std::vector<std::string> instanceTypes{};  ///< The families that it supports, such as "p5en". Empty for any.
};

[[nodiscard]] std::span<const Profile> builtInProfiles();

/// As a profile's file spells it: "nccl", "aws-ofi-nccl" and so on.
[[nodiscard]] std::string_view nameOf(Component component);

/// A built-in profile by its name, or a user's by its path. Throws kInvalidArgument.
[[nodiscard]] Profile loadProfile(const std::string& nameOrPath);

}  // namespace crossdock::tools
