#pragma once

#include <string>

#include "common/machine/machine.hpp"
#include "inspect/environment/profile.hpp"

namespace crossdock::tools {

struct Found {
  std::string value{};    ///< Empty if the node has nothing of the kind.
  std::string failure{};  ///< Then, what it lacks.
};

[[nodiscard]] Found discover(const Discovered& wanted, const Machine& machine);

}  // namespace crossdock::tools
