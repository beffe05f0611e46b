#pragma once

#include <string>

#include "ops/environment/profile.hpp"
#include "ops/machine/machine.hpp"

namespace crossdock::ops {

struct Found {
  std::string value{};    ///< Empty if the node has nothing of the kind.
  std::string failure{};  ///< Then, what it lacks.
};

[[nodiscard]] Found discover(const Discovered& wanted, const Machine& machine);

}  // namespace crossdock::ops
