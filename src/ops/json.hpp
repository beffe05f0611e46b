#pragma once

// Every JSON report, each one object on its own lines. Fields may be added under the same format_version, but never
// removed or changed.

#include <string>
#include <string_view>

#include "ops/report.hpp"

namespace crossdock::ops {

struct BenchMethod;
struct Measurement;
struct ProbeResult;
struct Workload;

[[nodiscard]] std::string toJson(const Workload& workload, const ProbeResult& result, const Settings& settings);
[[nodiscard]] std::string toJson(const Workload& workload, const BenchMethod& method, const Measurement& measurement,
                                 const Settings& settings);
/// `command` is empty if none was recognised.
[[nodiscard]] std::string toJson(std::string_view command, ExitCode exit, const Error& error, const Settings& settings);

}  // namespace crossdock::ops
