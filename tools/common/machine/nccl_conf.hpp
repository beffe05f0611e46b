#pragma once

// NCCL also takes its variables from files, where nobody remembers to look.

#include <string>
#include <string_view>
#include <vector>

#include "common/input/environment.hpp"
#include "common/machine/machine.hpp"

namespace crossdock::tools {

struct NcclConf {
  std::vector<std::string> files{};
  Environment values{};              ///< As NCCL takes them: the first of a name, with no quotes or line ends removed.
  std::vector<std::string> flaws{};  ///< Each names a file, a line and a cause, but never what the line says.
};

void parseNcclConf(std::string_view text, const std::string& path, NcclConf& conf);
/// Reads NCCL_CONF_FILE or else ~/.nccl.conf, and then the machine's /etc/nccl.conf.
[[nodiscard]] NcclConf readNcclConf(const Environment& environment, const Machine& machine);

}  // namespace crossdock::tools
