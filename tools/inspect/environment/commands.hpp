#pragma once

// `env` and `run`.

#include <string>
#include <vector>

#include "common/input/settings.hpp"
#include "common/report.hpp"

namespace crossdock::tools {

struct EnvironmentFlags {
  Flag profile;
  std::vector<std::string> scripts;
  bool deterministic = false;
  Flag root;
};

/// Both throw for bad input.
ExitCode printEnvironment(const EnvironmentFlags& flags, const Flag& format, const Publish& publish);
/// Replaces this process by `command`, which thus gets its signals and decides its exit status. Returns only if the
/// rules are broken, or, with a shell's 126 or 127, if the command cannot be started.
ExitCode runInEnvironment(const EnvironmentFlags& flags, std::vector<std::string> command, const Publish& publish);

}  // namespace crossdock::tools
