#pragma once

#include <memory>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <vector>

namespace crossdock::tools::doctor {

/// What a shared library says of itself, read without loading it.
struct ElfFile {
  /// Nothing unless `path` is a 64-bit shared library with a section table.
  [[nodiscard]] static std::optional<ElfFile> read(const std::string& path);

  std::string path;
  std::shared_ptr<void> mapping;  ///< Of the file, into which the views point.
  std::string soname{};
  std::vector<std::string> needed{};
  std::string rpath{};  ///< Empty if there is a RUNPATH, since the loader then ignores it.
  std::string runpath{};
  std::vector<std::string_view> exports{};  ///< Symbols, and the names of symbol versions.
  std::string_view constants{};

  [[nodiscard]] bool defines(std::string_view name) const;
  /// The text constants that hold `start`, each from there to its end.
  [[nodiscard]] std::set<std::string> constantsFrom(std::string_view start) const;
};

}  // namespace crossdock::tools::doctor
