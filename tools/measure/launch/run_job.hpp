#pragma once

#include <functional>
#include <string_view>

#include "common/input/settings.hpp"
#include "common/ranks/plan.hpp"
#include "common/report.hpp"
#include "crossdock/group.hpp"

namespace crossdock::tools {

/// What one rank does. All ranks return the same verdict, or throw.
using RankWork = std::function<Report(const Group&)>;
/// Reads a command's own input, before any rank starts. Both arguments outlive the work that it returns.
using Prepare = std::function<RankWork(const JobPlan&, Settings&)>;

/// Runs a collective command, on ranks that it starts or as a rank of a launcher's job, and explains any failure on
/// standard error. Under a launcher only rank 0 publishes, and writes the page that `flags` ask for. If the time limit
/// passes while this process itself is working, it publishes a failure and ends the process.
[[nodiscard]] ExitCode runJob(std::string_view command, const JobFlags& flags, const Prepare& prepare,
                              const Publish& publish);

/// The rank that prints `error` in full under a launcher, as `rank` sees it. Ranks with the same error agree
/// without talking, which they no longer can.
[[nodiscard]] int speakerFor(const Error& error, int rank, int ranks);

}  // namespace crossdock::tools
