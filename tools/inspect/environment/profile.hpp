#pragma once

// What a kind of cluster needs. A profile is plain data, the same on every machine; resolve.hpp applies it to a node.

#include <cstdint>
#include <map>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "common/machine/machine.hpp"
#include "common/version.hpp"

namespace crossdock::tools {

/// In `text`, ${NAME} stands for another variable's value on the node, and $$ for a dollar sign. Where that variable
/// is unset, the assignment is left out.
struct Assignment {
  std::string name;
  std::string text;
  std::string needs{};  ///< A further variable without which it is left out.
};

/// A variable whose value only the node knows.
struct Discovered {
  std::string name;
  std::string what;  ///< One of discoveryNames(); or "path" or "folder", for the first candidate that exists.
  std::vector<std::string> candidates{};
};

enum class Fabric : std::uint8_t { kUnstated, kEfa, kTcpxo, kRoce, kInfiniband, kTcp };

struct Profile {
  std::string name;  ///< A user's profile that states none goes by its path.
  std::string summary{};
  Fabric fabric = Fabric::kUnstated;
  std::vector<Assignment> values{};
  std::vector<Assignment> prepends{};                    ///< Put in front of a path list.
  std::vector<Discovered> discoveries{};                 ///< What is found takes the place of a value of the same name.
  std::map<std::string, Version, std::less<>> floors{};  ///< The oldest release of each component that works.
  std::vector<std::string> requiredPaths{};              ///< These may hold ${NAME} too.
  std::vector<std::string> instanceTypes{};  ///< The families that it supports, such as "p5en". Empty for any.
};

[[nodiscard]] std::span<const Profile> builtInProfiles();

/// A built-in profile by its name, or a user's by its path. Throws kInvalidArgument.
[[nodiscard]] Profile loadProfile(const std::string& nameOrPath);

struct Found {
  std::string value{};    ///< Empty if the node has nothing of the kind.
  std::string failure{};  ///< Then, what it lacks.
};

[[nodiscard]] std::vector<std::string> discoveryNames();
[[nodiscard]] Found discover(const Discovered& wanted, const Machine& machine);

}  // namespace crossdock::tools
