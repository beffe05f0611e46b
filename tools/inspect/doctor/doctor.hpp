#pragma once

#include <string>
#include <vector>

#include "common/input/settings.hpp"
#include "common/report.hpp"

namespace crossdock::tools {

struct DoctorFlags {
  Flag profile{}, root{}, loadTimeout{}, timeout{}, importTimeout{};
  std::vector<std::string> load{}, pythons{}, imports{};
  bool deterministic = false;
  bool image = false;
  bool strict = false;
  bool local = false;
};

/// Checks this machine and environment. Under a launcher it compares the ranks too: all of them return the same
/// verdict, and rank 0 publishes. Throws kInvalidArgument for bad flags.
[[nodiscard]] ExitCode runDoctor(const DoctorFlags& flags, const Publish& publish);

}  // namespace crossdock::tools
