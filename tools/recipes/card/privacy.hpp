#pragma once

// Cards get published, so they hold only what is known to say nothing about a site or a person.

#include <string_view>

#include "common/input/environment.hpp"

namespace crossdock::tools {

/// Whether text could be a path, a URL, an address, or the name of this or any other host.
[[nodiscard]] bool mayIdentifySite(std::string_view text);

/// The variables of the transports, CUDA, PyTorch and the determinism rules, less those whose name or value may be a
/// secret or identify a site.
[[nodiscard]] Environment recordableVariables(const Environment& environment);

}  // namespace crossdock::tools
