#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <vector>

namespace crossdock::tools {

/// A device's transmit counters. They cover the whole device, not one process.
struct CounterReading {
  std::string device;
  std::optional<std::uint64_t> bytesSent;  ///< Nothing if unreadable, which is not zero.
  std::string source;                      ///< The counters that were summed, or why none could be read.
};

/// Reads `devices`, which are named as in Transport::devices. Network interfaces are looked up in the `proc` beside
/// `sysfs`, and in `sysfs` only if that is missing.
[[nodiscard]] std::vector<CounterReading> readCounters(const std::vector<std::string>& devices,
                                                       const std::filesystem::path& sysfs = "/sys");

}  // namespace crossdock::tools
