#pragma once

#include <string>
#include <string_view>

#include "common/report.hpp"
#include "recipes/manifest/deployment.hpp"

namespace crossdock::tools::manifest {

/// That of the image in deploy/nemo-rl.
inline constexpr std::string_view kDefaultRayVersion = "2.58.0";

/// Each returns the manifest's text, or throws kInvalidArgument.
using Writer = std::string (*)(const Flags&, Notes&);
[[nodiscard]] std::string rayCluster(const Flags& flags, Notes& notes);
[[nodiscard]] std::string batchScript(const Flags& flags, Notes& notes);
[[nodiscard]] std::string dataPrepJob(const Flags& flags, Notes& notes);

/// `crossdock manifest KIND`.
ExitCode printManifest(std::string_view kind, Writer writer, const Flags& flags, const Publish& publish);

}  // namespace crossdock::tools::manifest
