#pragma once

// Which copy of each library a job would get, found by loading them in a job's order.

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "inspect/doctor/search.hpp"
#include "inspect/doctor/steps.hpp"

namespace crossdock::tools::doctor {

/// In the order of loading. kJob is one of the job's own libraries.
enum class Role : std::uint8_t { kJob, kNccl, kNvshmem, kNetPlugin, kGinPlugin, kLibfabric, kGdrcopy };

/// A library that another one links.
struct Link {
  std::string soname;
  std::vector<Copy> copies;  ///< The one that the loader takes is first. Empty if it finds none.
};

struct Library {
  Role role;
  std::string title;      ///< Such as "NCCL".
  std::string name;       ///< What the loader is asked for.
  std::string askedBy{};  ///< The variable or flag that names it, if one does.
  Fate fate = Fate::kNotRun;
  bool absent = false;
  std::string cause{};  ///< Unless it loaded.
  Copy taken{};         ///< Its path is empty if none was found.
  std::vector<Copy> others{};
  std::optional<ElfFile> file{};
  std::vector<Link> links{};

  [[nodiscard]] bool loaded() const { return fate == Fate::kDone; }
  [[nodiscard]] bool isOfiPlugin() const { return title == kOfiPlugin; }
  /// Such as "NCCL 2.30.4".
  [[nodiscard]] std::string label() const { return taken.version ? title + ' ' + taken.version->text() : title; }
  [[nodiscard]] const std::string& place() const { return taken.path.empty() ? name : taken.path; }

  static constexpr std::string_view kOfiPlugin = "aws-ofi-nccl";
};

struct Libraries {
  std::vector<Library> all;
  Answer libfabric;  ///< Its providers and variables.

  /// The first of that role that loaded, or null.
  [[nodiscard]] const Library* find(Role role) const;
};

/// The variables that say where a role's library is installed.
[[nodiscard]] std::vector<std::string> homeVariablesOf(Role role);
/// What NCCL loads for one name in NCCL_NET_PLUGIN or the like: that name if it exists, or else `stem`-name.so.
[[nodiscard]] std::string pluginFileOf(const std::string& name, const std::string& stem, const Search& search);

struct Evidence;
/// Needs the evidence as far as its `search`.
[[nodiscard]] Libraries loadLibraries(const Evidence& evidence);

}  // namespace crossdock::tools::doctor
