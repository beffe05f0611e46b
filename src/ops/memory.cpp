#include "ops/memory.hpp"

#include <algorithm>
#include <filesystem>
#include <fstream>
#include <string>
#include <string_view>

namespace crossdock::ops {
namespace {

namespace fs = std::filesystem;

std::optional<std::int64_t> readKibibytes(const char* path, std::string_view key) {
  std::ifstream file(path);
  for (std::string word; file >> word;) {
    if (std::int64_t count = 0; word == key && file >> count) return count * 1024;
  }
  return std::nullopt;
}

std::int64_t cappedByCgroup(std::int64_t bytes, const fs::path& root, fs::path group, const char* limitFile) {
  for (group = group.relative_path();; group = group.parent_path()) {
    std::ifstream file(root / group / limitFile);
    if (std::int64_t limit = 0; file >> limit) bytes = std::min(bytes, limit);
    if (group.empty()) return bytes;
  }
}

}  // namespace

std::optional<std::int64_t> availableMemory() {
  const auto free = readKibibytes("/proc/meminfo", "MemAvailable:");
  if (!free) return std::nullopt;
  std::int64_t bytes = *free;
  std::ifstream groups("/proc/self/cgroup");
  for (std::string id, controllers, group; getline(getline(getline(groups, id, ':'), controllers, ':'), group);) {
    if (controllers.empty()) bytes = cappedByCgroup(bytes, "/sys/fs/cgroup", group, "memory.max");
    if (controllers == "memory") bytes = cappedByCgroup(bytes, "/sys/fs/cgroup/memory", group, "memory.limit_in_bytes");
  }
  return bytes;
}

std::optional<std::int64_t> privateMemory() { return readKibibytes("/proc/self/status", "RssAnon:"); }

}  // namespace crossdock::ops
