#pragma once

// Where copies of a library lie, in the order in which the loader tries them. Which one wins is not taken from here,
// but from really loading it.

#include <cstdint>
#include <map>
#include <optional>
#include <span>
#include <string>

#include <vector>

#include "common/variables/variables.hpp"
#include "inspect/doctor/elf.hpp"

namespace crossdock::tools::doctor {

/// In the loader's order. It does not look in the last two.
enum class Route : std::uint8_t { kPreload, kRpath, kLibraryPath, kRunpath, kCache, kSystem, kPython, kElsewhere };

struct Copy {
  std::string path;  ///< With links resolved.
  Route route = Route::kElsewhere;
  std::string via{};         ///< The route in words, such as "RUNPATH of libtorch_cuda.so".
  std::string expectedBy{};  ///< A variable, such as NCCL_HOME, that says this is the copy to use.
  std::optional<Version> version{};

  [[nodiscard]] std::string folder() const { return path.substr(0, path.rfind('/')); }
};

/// `path` with links resolved, or as it is if it does not exist.
[[nodiscard]] std::string realPath(const std::string& path);
/// Adds the library at `path`, if there is one and it is not listed yet. Returns its entry, or null.
Copy* addCopy(std::vector<Copy>& copies, const std::string& path, Route route, const std::string& via);

class Search {
 public:
  explicit Search(const VariableValues& values);

  /// The RPATH and RUNPATH of those `objects` that link `soname` count too.
  [[nodiscard]] std::vector<Copy> copiesOf(const std::string& soname, std::span<const ElfFile> objects = {}) const;
  /// From a library's name to its paths, in order.
  [[nodiscard]] const std::multimap<std::string, std::string>& cache() const { return cache_; }

 private:
  std::vector<std::string> preloads_;
  std::vector<std::string> libraryPath_;
  std::multimap<std::string, std::string> cache_;
  std::vector<std::string> systemFolders_;
};

/// A variable's places, split as the loader splits them.
[[nodiscard]] std::vector<std::string> placesIn(const VariableValues& values, const std::string& name);

}  // namespace crossdock::tools::doctor
