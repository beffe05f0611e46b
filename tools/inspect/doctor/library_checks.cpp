// Whether each library loads, is the copy that was meant, and has what others need of it.

#include <filesystem>

#include "inspect/doctor/check.hpp"

namespace crossdock::tools::doctor {
namespace {

/// A library loads without its section table, but we then see nothing of it.
bool hasSymbols(const Library& library) { return library.file && !library.file->exports.empty(); }

std::string describe(const Copy& copy) {
  return fmt::format("{}{} ({})", copy.version ? copy.version->text() + " at " : "", copy.path, copy.via);
}

/// How to make `wanted` win over `winner`.
std::string preferring(const Copy& wanted, const Copy& winner) {
  if (winner.route == Route::kPreload) return fmt::format("put {} in LD_PRELOAD in its place", wanted.path);
  if (winner.route == Route::kRpath)
    return fmt::format("put {} in LD_PRELOAD, since an RPATH outranks LD_LIBRARY_PATH", wanted.path);
  return fmt::format("put {} first in LD_LIBRARY_PATH{}", wanted.folder(),
                     winner.route == Route::kRunpath ? "; an entry in ld.so.conf.d does not outrank a RUNPATH" : "");
}

/// The symbol or symbol version for want of which the loader refused a library, or "".
std::string missingSymbol(const Library& library) {
  if (library.fate != Fate::kFailed) return "";
  for (const std::string_view start : {"undefined symbol: ", "version `"}) {
    const std::size_t at = library.cause.find(start);
    if (at == std::string::npos) continue;
    const std::string rest = library.cause.substr(at + start.size());
    return rest.substr(0, rest.find_first_of(",'"));
  }
  return "";
}

void explainAbsence(const Evidence& evidence, const Library& library, Result& result) {
  result.state(library.title + ": not found");
  const auto need = evidence.needFor(library);
  if (!need) return;
  result.find(
      need->severity,
      fmt::format("the loader finds no {}, but {} needs it{}", library.name, need->by,
                  library.role == Role::kNetPlugin ? "; NCCL would fall back to another network without an error" : ""),
      library.others.empty() ? fmt::format("install {}, or correct the path to it", library.title)
                             : preferring(library.others.front(), {}));
}

void explainRefusal(const Evidence& evidence, const Library& library, Result& result) {
  result.state(library.title + ": does not load");
  if (library.fate != Fate::kFailed) {
    return result.find(
        Severity::kError, fmt::format("the process that loaded {} {}", library.place(), library.cause),
        fmt::format("reinstall {}{}", library.title,
                    library.fate == Fate::kHung ? ", or raise --load-timeout if its file system is slow" : ""));
  }
  if (!missingSymbol(library).empty()) return;  // The symbols check says more.
  const auto need = evidence.needFor(library);
  const bool wantsDriver = library.cause.starts_with("libcuda.so") || library.cause.starts_with("libnvidia-ml.so");
  if (wantsDriver && evidence.machine.gpus.empty() && library.role != Role::kJob &&
      (evidence.flags.image || !evidence.profile)) {
    return result.find(
        Severity::kNote,
        fmt::format("{} could not be tried: it links the NVIDIA driver, and there is no GPU here", library.title),
        "run doctor again on a machine with a GPU");
  }
  result.find(need ? need->severity : Severity::kWarning,
              fmt::format("{} does not load: {}", library.place(), library.cause),
              "install what is missing, add its folder to LD_LIBRARY_PATH, or reinstall " + library.title);
}

void checkLibraries(const Evidence& evidence, Result& result) {
  for (const Library& library : evidence.libraries.all) {
    if (library.fate == Fate::kNotRun) {
      return result.leaveOpen("no library could be loaded: " + library.cause,
                              "mount /proc, and check LD_PRELOAD and LD_LIBRARY_PATH");
    }
    if (library.loaded()) {
      result.state(fmt::format("{}: {} ({})", library.label(), library.taken.path, library.taken.via));
    } else {
      (library.absent ? explainAbsence : explainRefusal)(evidence, library, result);
    }
  }
}

void judgeLoser(const Library& library, const Copy& loser, Result& result) {
  const Copy& winner = library.taken;
  const bool same = loser.version && loser.version == winner.version;
  if (!loser.expectedBy.empty()) {
    const Severity severity = same ? Severity::kNote : library.loaded() ? Severity::kError : Severity::kWarning;
    return result.find(severity,
                       fmt::format("{} points to {} {}, but the loader takes {}", loser.expectedBy, library.title,
                                   describe(loser), winner.path.empty() ? "none" : describe(winner)),
                       preferring(loser, winner));
  }
  if (!library.loaded() || same || !loser.version || !winner.version) return;
  const std::string both = fmt::format("the loader takes {} {}", library.title, describe(winner));
  if (loser.route == Route::kPython) {
    if (winner.route == Route::kPreload) return;
    result.find(Severity::kNote, fmt::format("{}, but PyTorch's wheels load their own: {}", both, describe(loser)),
                "to check what such a job gets, add --load with the path of torch/lib/libtorch_cuda.so");
  } else if (loser.version > winner.version) {
    result.find(Severity::kWarning, fmt::format("{}, which hides the newer {}", both, describe(loser)),
                preferring(loser, winner) + "; or remove the copy that is not wanted");
  } else if (winner.route == Route::kRunpath && loser.route <= Route::kSystem) {
    result.find(Severity::kNote,
                fmt::format("{}, but a job that loads in another order gets {}", both, describe(loser)),
                preferring(winner, {}));
  }
}

void checkShadowing(const Evidence& evidence, Result& result) {
  for (const Library& library : evidence.libraries.all) {
    for (const Copy& loser : library.others) {
      result.state(fmt::format("another {}: {}", library.title, describe(loser)));
      if (library.fate != Fate::kNotRun) judgeLoser(library, loser, result);
    }
  }
  if (result.facts.empty()) result.state("no library has a second copy");
}

void explainSymbol(const Library& library, const std::string& symbol, Result& result) {
  if (symbol.starts_with("Py") || symbol.starts_with("_Py")) {
    return result.leaveOpen(
        fmt::format("{} is a Python extension, which loads only after Python itself", library.taken.path),
        "name libpython in an earlier --load");
  }
  const auto has = [&](const Copy& copy) {
    const auto file = ElfFile::read(copy.path);
    return file && file->defines(symbol);
  };
  for (const Link& link : library.links) {
    const auto able = std::ranges::find_if(link.copies, has);
    if (able == link.copies.end() || able == link.copies.begin()) continue;
    return result.find(
        Severity::kError,
        fmt::format("{} needs {} from {}, but the loader takes {}, which lacks it; {} has it", library.taken.path,
                    symbol, link.soname, describe(link.copies.front()), describe(*able)),
        preferring(*able, link.copies.front()));
  }
  result.find(Severity::kError, fmt::format("{} does not load: {}", library.title, library.cause),
              "install the releases of its dependencies that it was built against");
}

std::vector<std::string> neededSymbols(Role role) {
  if (role == Role::kNccl) return {"ncclGetVersion", "ncclCommInitRank", "ncclSend", "ncclRecv"};
  if (role == Role::kNvshmem) return {"nvshmem_malloc"};
  if (role == Role::kLibfabric) return {"fi_version", "fi_getinfo", "fi_fabric", "FABRIC_1.3"};
  if (role == Role::kGdrcopy) return {"gdr_open", "gdr_pin_buffer"};
  return {};
}

void checkSymbols(const Evidence& evidence, Result& result) {
  int checked = 0;
  for (const Library& library : evidence.libraries.all) {
    if (const std::string symbol = missingSymbol(library); !symbol.empty()) explainSymbol(library, symbol, result);
    if (!library.loaded()) continue;
    if (!hasSymbols(library)) {
      result.leaveOpen(fmt::format("the symbols of {} cannot be read", library.taken.path),
                       "use a build that keeps its section table");
      continue;
    }
    ++checked;
    std::vector<std::string> missing = neededSymbols(library.role);
    std::erase_if(missing, [&](const std::string& name) { return library.file->defines(name); });
    if (missing.empty()) continue;
    result.find(
        Severity::kError,
        fmt::format("{} lacks {}, so it is a stub, a fork or too old", library.taken.path, joined(missing, ", ")),
        fmt::format("install a current {}, and put it first in LD_LIBRARY_PATH", library.title));
  }
  if (checked == 0 && result.findings.empty()) return result.skip("no library loaded");
  if (result.findings.empty()) result.state("every symbol is resolved");
}

/// A network stack that a library may drag in, and the roles that are known to link it.
struct Stack {
  std::string_view soname;
  std::vector<Role> linkedBy;
};

void judgeLink(const Evidence& evidence, const Library& library, const Link& link, Result& result) {
  static const std::array kStacks{Stack{"libmpi.", {}}, Stack{"libucp.", {Role::kLibfabric}},
                                  Stack{"libnvshmem_host.", {}},
                                  Stack{"libnccl.", {Role::kNvshmem, Role::kNetPlugin, Role::kGinPlugin}},
                                  Stack{"libfabric.", {Role::kNetPlugin, Role::kGinPlugin}}};
  if (library.role == Role::kJob) {
    if (!evidence.needs.gin || !link.soname.starts_with("libnvshmem_host.")) return;
    return result.find(
        Severity::kNote,
        fmt::format("{} links {}, though its traffic goes through NCCL's GIN", library.title, link.soname),
        "keep NVSHMEM in the image: the library does not load without it");
  }
  if (library.role == Role::kNetPlugin && !library.isOfiPlugin()) return;  // Other vendors' lists are not known.
  for (const Stack& stack : kStacks) {
    if (!link.soname.starts_with(stack.soname) || listHas(stack.linkedBy, library.role)) continue;
    result.find(Severity::kWarning,
                fmt::format("{} links {}, which its usual builds do not", library.taken.path, link.soname),
                fmt::format("keep {} in every image that has this build, or rebuild without it", link.soname));
  }
}

/// Whoever sets a variable such as NVSHMEM_HOME builds against that folder.
void checkBuildFiles(const Evidence& evidence, Role role, const std::vector<std::string>& files, Result& result) {
  for (const std::string& variable : homeVariablesOf(role)) {
    const std::filesystem::path home(evidence.value(variable));
    std::error_code failure;
    if (!is_directory(home, failure)) continue;
    std::vector<std::string> missing = files;
    std::erase_if(missing, [&](const std::string& file) {
      constexpr std::array kFolders{"include", "build/include", "lib", "lib64"};
      return std::ranges::any_of(kFolders, [&](const char* folder) { return exists(home / folder / file, failure); });
    });
    if (missing.empty()) continue;
    result.find(Severity::kWarning,
                fmt::format("{} lacks {}, so nothing can be compiled against it", evidence.show(variable),
                            joined(missing, " and ")),
                "install the development package as well as the run-time one");
  }
}

void checkDependencies(const Evidence& evidence, Result& result) {
  constexpr std::array kRuntime{"libc.",     "libm.",      "libdl.",     "librt.", "libpthread.",
                                "libgcc_s.", "libstdc++.", "libatomic.", "ld-"};
  for (const Library& library : evidence.libraries.all) {
    if (!hasSymbols(library)) continue;
    std::vector<std::string> names;
    for (const Link& link : library.links) {
      if (std::ranges::any_of(kRuntime, [&](const char* start) { return link.soname.starts_with(start); })) continue;
      names.push_back(link.soname + (link.copies.empty() && !library.loaded() ? " (not found)" : ""));
      judgeLink(evidence, library, link, result);
    }
    result.state(
        fmt::format("{} links {}", library.title, names.empty() ? "only the C and C++ runtimes" : joined(names, ", ")));
  }
  checkBuildFiles(evidence, Role::kNccl, {"nccl.h"}, result);
  checkBuildFiles(evidence, Role::kNvshmem, {"nvshmem.h", "libnvshmem_device.a"}, result);
  if (result.facts.empty()) result.skip("no library was found");
}

}  // namespace

std::vector<Check> libraryChecks() {
  return {{"libraries", checkLibraries},
          {"shadowing", checkShadowing},
          {"symbols", checkSymbols},
          {"dependencies", checkDependencies}};
}

}  // namespace crossdock::tools::doctor
