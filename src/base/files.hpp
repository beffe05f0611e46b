#pragma once

// The kernel's small files. Containers may hide any of them, so what cannot be read is empty.

#include <algorithm>
#include <filesystem>
#include <fstream>
#include <string>
#include <vector>

namespace crossdock::base {

[[nodiscard]] inline std::string firstLine(const std::filesystem::path& file) {
  std::string line;
  std::ifstream stream(file);
  std::getline(stream, line);
  return line;
}

/// Sorted.
[[nodiscard]] inline std::vector<std::string> namesIn(const std::filesystem::path& folder) {
  std::vector<std::string> names;
  std::error_code failure;
  for (std::filesystem::directory_iterator entry(folder, failure), end; !failure && entry != end;
       entry.increment(failure)) {
    names.push_back(entry->path().filename());
  }
  std::sort(names.begin(), names.end());
  return names;
}

}  // namespace crossdock::base
