#include "inspect/doctor/libraries.hpp"

#include <fmt/core.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <filesystem>

#include "common/text.hpp"
#include "inspect/doctor/evidence.hpp"

namespace crossdock::tools::doctor {
namespace {

namespace fs = std::filesystem;

/// Where installers leave libraries without always telling the loader.
constexpr std::array kUsualPrefixes{"/opt/amazon/efa", "/opt/amazon/ofi-nccl", "/opt/aws-ofi-nccl", "/opt/gdrcopy",
                                    "/opt/nccl/build", "/opt/nvshmem",         "/var/lib/tcpxo"};
constexpr std::array kLibraryFolders{"lib", "lib64", "lib/x86_64-linux-gnu", "lib/aarch64-linux-gnu", "build/lib"};
/// Each costs a process.
constexpr std::size_t kMostVersionsRead = 6;

std::vector<fs::path> pythonPrefixes(const VariableValues& values) {
  for (const char* name : {"VIRTUAL_ENV", "CONDA_PREFIX"}) {
    if (!valueOf(values, name).empty()) return {valueOf(values, name)};
  }
  for (const fs::path folder : splitList(valueOf(values, "PATH"), ':')) {
    // The system's Python installs under /usr/local.
    if (access((folder / "python3").c_str(), X_OK) == 0) return {folder / "..", folder / "../local"};
  }
  return {};
}

std::optional<Version> ofiPluginVersion(const ElfFile& file) {
  const std::string start = fmt::format("{} ", Library::kOfiPlugin);
  for (const std::string& text : file.constantsFrom(start)) {
    const auto version = Version::parse(text.substr(start.size()));
    if (version && text.find('.') != std::string::npos) return version;
  }
  return std::nullopt;
}

class Survey {
 public:
  explicit Survey(const Evidence& evidence) : evidence_(evidence), search_(evidence.search) {}

  Libraries run() {
    std::vector<Library> libraries = plan();
    std::vector<std::string> steps;
    std::string libfabric;
    for (const Library& library : libraries) {
      steps.push_back((library.role == Role::kJob ? "load-globally=" : "load=") + library.name);
      if (library.role == Role::kLibfabric) libfabric = library.name;
    }
    steps.push_back("ask=" + libfabric);
    std::vector<Answer> answers = takeSteps(steps, evidence_.resolved.environment, evidence_.loadSeconds);

    for (std::size_t i = 0; i < libraries.size(); ++i) record(libraries[i], answers[i]);
    for (Library& library : libraries) findOthers(library);
    return {std::move(libraries), std::move(answers.back())};
  }

 private:
  [[nodiscard]] std::string setting(const std::string& name) const { return std::string(evidence_.value(name)); }

  [[nodiscard]] std::vector<Library> plan() const {
    std::vector<Library> libraries;
    for (const std::string& name : evidence_.flags.load)
      libraries.push_back({Role::kJob, fs::path(name).filename(), name, "--load"});
    const auto addNamed = [&](Role role, const char* title, const char* variable, const char* usual) {
      const std::string own = setting(variable);
      libraries.push_back({role, title, own.empty() ? usual : own, own.empty() ? "" : variable});
    };
    addNamed(Role::kNccl, "NCCL", "CROSSDOCK_NCCL", "libnccl.so.2");
    libraries.push_back({Role::kNvshmem, "NVSHMEM", "libnvshmem_host.so.3"});
    const auto addPlugins = [&](Role role, const char* title, const char* variable, const char* stem) {
      for (const std::string& name : splitList(setting(variable), ',')) {
        if (name.empty() || folded(name) == "none") continue;
        libraries.push_back({role, title, pluginFileOf(name, stem, search_), variable});
      }
    };
    if (setting("NCCL_NET_PLUGIN").empty())
      libraries.push_back({Role::kNetPlugin, "NCCL's network plugin", "libnccl-net.so"});
    addPlugins(Role::kNetPlugin, "NCCL's network plugin", "NCCL_NET_PLUGIN", "libnccl-net");
    if (setting("NCCL_GIN_PLUGIN") != setting("NCCL_NET_PLUGIN")) {
      addPlugins(Role::kGinPlugin, "NCCL's GIN plugin", "NCCL_GIN_PLUGIN", "libnccl-gin");
    }
    addNamed(Role::kLibfabric, "libfabric", "CROSSDOCK_LIBFABRIC", "libfabric.so.1");
    libraries.push_back({Role::kGdrcopy, "GDRCopy", "libgdrapi.so.2"});

    // Where pip's copy is the only one, PyTorch finds it through its RPATH.
    for (Library& library : libraries) {
      std::vector<Copy> copies;
      addPythonCopies(library, copies);
      if (!copies.empty() && evidence_.flags.load.empty() && search_.copiesOf(library.name).empty()) {
        library.name = copies.front().path;
        library.taken = copies.front();
      }
    }
    return libraries;
  }

  void addPythonCopies(const Library& library, std::vector<Copy>& copies) const {
    if (library.role != Role::kNccl && library.role != Role::kNvshmem) return;
    const fs::path inPackages = fs::path("nvidia") / folded(library.title) / "lib" / library.name;
    for (const fs::path& prefix : pythonPrefixes(evidence_.values)) {
      for (const std::string& python : hooks::namesIn(prefix / "lib")) {
        if (!python.starts_with("python")) continue;
        for (const char* packages : {"site-packages", "dist-packages"}) {
          addCopy(copies, prefix / "lib" / python / packages / inPackages, Route::kPython, "Python's packages");
        }
      }
    }
  }

  void record(Library& library, const Answer& answer) {
    for (const std::string& path : answer.all("object")) {
      if (auto object = ElfFile::read(path)) resident_.push_back(std::move(*object));
    }
    library.fate = answer.fate;
    library.cause = answer.cause;
    library.absent = answer.cause.starts_with(library.name + ": cannot open shared object file: No such");
    if (library.absent) return;
    if (library.taken.path.empty()) library.taken = copyTaken(library, answer.first("path"));
    library.taken.version = Version::parse(answer.first("version"));

    const bool plugin = library.role == Role::kNetPlugin || library.role == Role::kGinPlugin;
    library.file = ElfFile::read(library.taken.path);
    if (!library.file) return;
    if (plugin && !library.file->constantsFrom(Library::kOfiPlugin).empty()) {
      library.title = Library::kOfiPlugin;
      library.taken.version = ofiPluginVersion(*library.file);
    }
    for (const std::string& soname : library.file->needed)
      library.links.push_back(linkOf(*library.file, soname, library.loaded()));
    if (!library.loaded()) refused_.push_back(*library.file);
  }

  /// `loaded` is empty if the loader did not get far enough to say.
  [[nodiscard]] Copy copyTaken(const Library& library, const std::string& loaded) const {
    if (library.name.find('/') != std::string::npos)
      return {realPath(library.name), Route::kElsewhere, library.askedBy};
    const std::vector<Copy> copies = search_.copiesOf(library.name, resident_);
    if (loaded.empty()) return copies.empty() ? Copy{} : copies.front();
    const std::string path = realPath(loaded);
    const auto found = std::ranges::find_if(copies, [&](const Copy& copy) { return copy.path == path; });
    return found == copies.end() ? Copy{path, Route::kElsewhere, "the loader's own search"} : *found;
  }

  /// A library that is already in the process wins, wherever it came from. Losers matter only after a failure.
  [[nodiscard]] Link linkOf(const ElfFile& file, const std::string& soname, bool loaded) const {
    Link link{soname, {}};
    const auto resident = std::ranges::find_if(resident_, [&](const ElfFile& each) { return each.soname == soname; });
    if (resident != resident_.end()) {
      if (loaded) return {soname, {{realPath(resident->path)}}};
      link.copies.push_back(copyTaken({Role::kJob, "", soname}, resident->path));
    }
    for (const Copy& copy : search_.copiesOf(soname, {&file, 1})) addCopy(link.copies, copy.path, copy.route, copy.via);
    return link;
  }

  void findOthers(Library& library) const {
    if (library.role == Role::kJob || library.name.find('/') != std::string::npos) return;
    std::vector<Copy> copies = search_.copiesOf(library.name, resident_);
    for (const Copy& copy : search_.copiesOf(library.name, refused_)) addCopy(copies, copy.path, copy.route, copy.via);
    addPythonCopies(library, copies);
    for (const std::string& variable : homeVariablesOf(library.role)) {
      if (setting(variable).empty()) continue;
      for (const char* folder : kLibraryFolders) {
        Copy* copy = addCopy(copies, fs::path(setting(variable)) / folder / library.name, Route::kElsewhere, variable);
        if (copy != nullptr) copy->expectedBy = variable;
      }
    }
    for (const fs::path prefix : kUsualPrefixes) {
      for (const char* folder : kLibraryFolders)
        addCopy(copies, prefix / folder / library.name, Route::kElsewhere, "not on the loader's path");
    }
    for (Copy& copy : copies) {
      if (copy.path == library.taken.path) continue;
      if (library.others.size() < kMostVersionsRead) copy.version = versionOf(library.role, copy.path);
      library.others.push_back(std::move(copy));
    }
  }

  [[nodiscard]] std::optional<Version> versionOf(Role role, const std::string& path) const {
    if (role == Role::kNetPlugin || role == Role::kGinPlugin) {
      const auto file = ElfFile::read(path);
      return file ? ofiPluginVersion(*file) : std::nullopt;
    }
    Environment environment = evidence_.resolved.environment;
    environment.erase("LD_PRELOAD");  // Or that copy could answer for this one.
    return Version::parse(takeSteps({"load=" + path}, environment, evidence_.loadSeconds).front().first("version"));
  }

  const Evidence& evidence_;
  const Search& search_;
  std::vector<ElfFile> resident_;  ///< What is in the process after the steps recorded so far.
  std::vector<ElfFile> refused_;
};

}  // namespace

const Library* Libraries::find(Role role) const {
  const auto found = std::ranges::find_if(all, [&](const Library& each) { return each.role == role && each.loaded(); });
  return found == all.end() ? nullptr : &*found;
}

std::vector<std::string> homeVariablesOf(Role role) {
  if (role == Role::kNccl) return {"NCCL_HOME", "EP_NCCL_ROOT_DIR"};
  if (role == Role::kNvshmem) return {"NVSHMEM_HOME", "NVSHMEM_DIR"};
  return {};
}

std::string pluginFileOf(const std::string& name, const std::string& stem, const Search& search) {
  const bool isFile = name.find('/') != std::string::npos || name.find(".so") != std::string::npos;
  return isFile || !search.copiesOf(name).empty() ? name : fmt::format("{}-{}.so", stem, name);
}

Libraries loadLibraries(const Evidence& evidence) { return Survey(evidence).run(); }

}  // namespace crossdock::tools::doctor
