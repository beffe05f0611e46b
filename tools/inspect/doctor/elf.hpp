#pragma once

// What a shared library says of itself, read without loading it.

#include <cstdint>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <vector>

namespace crossdock::tools::doctor {

class ElfFile {
 public:
  /// Nothing unless `path` is a 64-bit shared library whose section table is sound. Its constant data, which can be
  /// large, is read only if asked for.
  [[nodiscard]] static std::optional<ElfFile> read(const std::string& path, bool withConstants = false);

  std::string path;
  std::string soname;
  std::vector<std::string> needed;
  std::string rpath;  ///< Empty if there is a RUNPATH, since the loader then ignores it.
  std::string runpath;

  /// Takes a symbol, or the name of a symbol version.
  [[nodiscard]] bool defines(std::string_view name) const;
  [[nodiscard]] std::set<std::string> exportsStartingWith(std::string_view prefix) const;
  /// The text constants that hold `start`, each from there to its end.
  [[nodiscard]] std::set<std::string> constantsFrom(std::string_view start) const;

 private:
  class Reader;

  [[nodiscard]] std::string_view nameAt(std::uint64_t offset) const;

  std::string names_;
  std::vector<std::uint32_t> exports_;  ///< Offsets into names_.
  std::string constants_;
};

}  // namespace crossdock::tools::doctor
