#pragma once

#include <string_view>

#include "ops/document/node.hpp"
#include "ops/report.hpp"

namespace crossdock::ops {

/// The fields with which every command's JSON report starts.
[[nodiscard]] inline Node reportHead(std::string_view command, ExitCode exit) {
  return Node::map({{"format_version", 1},
                    {"command", command},
                    {"version", CROSSDOCK_VERSION},
                    {"verdict", verdictOf(exit)},
                    {"exit_code", static_cast<int>(exit)}});
}

}  // namespace crossdock::ops
