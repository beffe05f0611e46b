#include "base/resources.hpp"

#include <linux/mempolicy.h>
#include <sched.h>
#include <sys/random.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <fstream>
#include <sstream>

#include "base/descriptor.hpp"
#include "base/mapping.hpp"

namespace crossdock::base {
namespace {

namespace fs = std::filesystem;

/// The `index`th word of a file, if it is a number that is not negative. Cgroups spell "no limit" as max or -1.
std::optional<std::uint64_t> numberIn(const fs::path& file, int index = 0) {
  std::ifstream stream(file);
  std::int64_t value = -1;
  for (int i = 0; i <= index; ++i) stream >> value;
  return stream && value >= 0 ? std::optional<std::uint64_t>(value) : std::nullopt;
}

std::optional<std::uint64_t> numberAfter(const fs::path& file, std::string_view key) {
  std::ifstream stream(file);
  for (std::string word; stream >> word;) {
    if (std::uint64_t value = 0; word == key && stream >> value) return value;
  }
  return std::nullopt;
}

/// The folders of this process's cgroup and its ancestors, in version 2 and under version 1's `controller`.
std::vector<fs::path> cgroupFolders(const fs::path& root, const std::string& controller) {
  std::vector<fs::path> folders;
  std::ifstream stream(root / "proc/self/cgroup");
  for (std::string line; std::getline(stream, line);) {
    std::istringstream fields(line);
    std::string controllers;
    std::string path;
    fields.ignore(static_cast<std::streamsize>(line.size()), ':');
    std::getline(std::getline(fields, controllers, ':'), path);
    fs::path folder = root / "sys/fs/cgroup";
    if (!controllers.empty()) {
      if (("," + controllers + ",").find("," + controller + ",") == std::string::npos) continue;
      folder /= controller;
    }
    folders.push_back(folder);
    for (const fs::path& part : fs::path(path).relative_path()) folders.push_back(folder /= part);
  }
  return folders;
}

}  // namespace

std::string machineId() {
  std::string id;
  if (std::getline(std::ifstream("/proc/sys/kernel/random/boot_id"), id)) return id;
  std::array<char, 256> name{};
  gethostname(name.data(), name.size() - 1);
  return name.data();
}

std::vector<std::uint16_t> allowedCpus() {
  std::array<cpu_set_t, 8> sets{};  // Room for 8192 CPUs.
  std::vector<std::uint16_t> cpus;
  if (sched_getaffinity(0, sizeof sets, sets.data()) != 0) return {0};
  for (std::size_t cpu = 0; cpu < sizeof sets * 8; ++cpu) {
    if (CPU_ISSET_S(cpu, sizeof sets, sets.data())) cpus.push_back(static_cast<std::uint16_t>(cpu));
  }
  return cpus;
}

std::optional<double> cpuQuota(const fs::path& root) {
  std::optional<double> least;
  for (const fs::path& folder : cgroupFolders(root, "cpu")) {
    const bool unified = numberIn(folder / "cpu.max").has_value();
    const auto quota = numberIn(folder / (unified ? "cpu.max" : "cpu.cfs_quota_us"));
    const auto period = unified ? numberIn(folder / "cpu.max", 1) : numberIn(folder / "cpu.cfs_period_us");
    if (!quota || !period || *period == 0) continue;
    const double cpus = static_cast<double>(*quota) / static_cast<double>(*period);
    least = std::min(least.value_or(cpus), cpus);
  }
  return least;
}

std::size_t availableMemory(const fs::path& root) {
  const auto kibibytes = numberAfter(root / "proc/meminfo", "MemAvailable:");
  std::uint64_t room = kibibytes ? *kibibytes << 10 : sysconf(_SC_AVPHYS_PAGES) * pageBytes();
  for (const fs::path& folder : cgroupFolders(root, "memory")) {
    const bool unified = numberIn(folder / "memory.current").has_value();
    const auto limit = numberIn(folder / (unified ? "memory.max" : "memory.limit_in_bytes"));
    if (!limit) continue;
    std::uint64_t used = numberIn(folder / (unified ? "memory.current" : "memory.usage_in_bytes")).value_or(0);
    for (const std::string cache : {"active_file", "inactive_file"}) {
      used -= std::min(used, numberAfter(folder / "memory.stat", unified ? cache : "total_" + cache).value_or(0));
    }
    room = std::min(room, *limit - std::min(*limit, used));
  }
  return room;
}

std::optional<std::int64_t> privateMemory() {
  const auto kibibytes = numberAfter("/proc/self/status", "RssAnon:");
  return kibibytes ? std::optional<std::int64_t>(*kibibytes << 10) : std::nullopt;
}

int currentNumaNode() {
  unsigned cpu = 0;
  unsigned node = 0;
  return syscall(SYS_getcpu, &cpu, &node, nullptr) == 0 ? static_cast<int>(node) : -1;
}

void preferNumaNode(std::span<std::byte> memory, int node) {
  std::array<std::uint64_t, 16> mask{};
  constexpr int kNodes = 64 * mask.size();
  if (node < 0 || node >= kNodes) return;
  mask[node / 64] = std::uint64_t{1} << (node % 64);
  syscall(SYS_mbind, memory.data(), memory.size(), MPOL_PREFERRED, mask.data(), kNodes + 1, 0);
}

std::uint64_t randomWord() {
  std::uint64_t word = 0;
  if (getrandom(&word, sizeof word, 0) != sizeof word) throwSystemError("getrandom");
  return word;
}

}  // namespace crossdock::base
