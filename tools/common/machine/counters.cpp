#include "common/machine/counters.hpp"

#include <fmt/core.h>

#include <array>
#include <charconv>
#include <fstream>
#include <sstream>
#include <string_view>

#include "hooks/system.hpp"

namespace crossdock::tools {
namespace {

namespace fs = std::filesystem;

// Which of these moves depends on the operation and the driver, and older drivers lack some.
constexpr std::array kEfaFamilies{"hw_counters/tx_bytes", "hw_counters/send_bytes", "hw_counters/rdma_write_bytes",
                                  "hw_counters/rdma_read_resp_bytes"};
constexpr const char* kInfinibandWords = "counters/port_xmit_data";
constexpr std::uint64_t kBytesPerWord = 4;

std::optional<std::uint64_t> readNumber(std::istream&& stream) {
  std::string word;
  stream >> word;
  std::uint64_t number = 0;
  const auto [end, failure] = std::from_chars(word.data(), word.data() + word.size(), number);
  if (failure != std::errc() || end != word.data() + word.size()) return std::nullopt;
  return number;
}

bool present(const fs::path& path) {
  std::error_code ignored;
  return fs::exists(path, ignored);
}

CounterReading readRdmaDevice(const std::string& name, const fs::path& device) {
  std::uint64_t total = 0;
  std::string summed;
  for (const std::string& number : hooks::namesIn(device / "ports")) {
    const fs::path port = device / "ports" / number;
    std::vector<fs::path> files;
    for (const char* family : kEfaFamilies) {
      if (present(port / family)) files.push_back(port / family);
    }
    const bool inWords = files.empty() && present(port / kInfinibandWords);
    if (inWords) files.push_back(port / kInfinibandWords);

    for (const fs::path& file : files) {
      const auto count = readNumber(std::ifstream(file));
      // A sum that lacks a term in one of two readings would pass for growth.
      if (!count) return {name, std::nullopt, fmt::format("{} holds no readable number", file.string())};
      total += inWords ? *count * kBytesPerWord : *count;
      summed += fmt::format("{}{}{}", summed.empty() ? "" : " + ", inWords ? "4 x " : "",
                            file.lexically_relative(device).string());
    }
  }
  if (summed.empty()) return {name, std::nullopt, fmt::format("{} shows no transmit counters", device.string())};
  return {name, total, summed};
}

CounterReading readInterface(const std::string& name, const fs::path& sysfs) {
  const std::string interface = name.substr(0, name.find(':'));  // eth0:1 is an address of eth0.

  // /sys/class/net shows the network namespace of whoever mounted it; this table shows ours.
  const fs::path table = (sysfs / "../proc/thread-self/net/dev").lexically_normal();
  std::ifstream lines(table);
  if (!lines) {
    const fs::path file = sysfs / "class/net" / interface / "statistics/tx_bytes";
    const auto count = readNumber(std::ifstream(file));
    return {name, count, count ? "statistics/tx_bytes" : fmt::format("{} cannot be read", file.string())};
  }

  constexpr int kReceiveColumns = 8;
  for (std::string line; std::getline(lines, line);) {
    line.erase(0, line.find_first_not_of(' '));
    if (!line.starts_with(interface + ':')) continue;
    std::istringstream columns(line.substr(interface.size() + 1));
    std::string skipped;
    for (int column = 0; column < kReceiveColumns; ++column) columns >> skipped;
    if (const auto count = readNumber(std::move(columns))) return {name, count, "transmit bytes in /proc/net/dev"};
  }
  return {name, std::nullopt,
          fmt::format("neither {} nor {} shows it", (sysfs / "class/infiniband").string(), table.string())};
}

}  // namespace

std::vector<CounterReading> readCounters(const std::vector<std::string>& devices, const fs::path& sysfs) {
  std::vector<CounterReading> readings;
  for (const std::string& name : devices) {
    const fs::path rdmaDevice = sysfs / "class/infiniband" / name;
    if (name.empty() || name.find('/') != std::string::npos) {
      readings.push_back({name, std::nullopt, "this is not the name of a device"});
    } else {
      readings.push_back(present(rdmaDevice) ? readRdmaDevice(name, rdmaDevice) : readInterface(name, sysfs));
    }
  }
  return readings;
}

}  // namespace crossdock::tools
