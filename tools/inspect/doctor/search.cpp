#include "inspect/doctor/search.hpp"

#include <dlfcn.h>
#include <link.h>

#include <algorithm>
#include <filesystem>

#include "common/process.hpp"
#include "common/text.hpp"

namespace crossdock::tools::doctor {
namespace {

namespace fs = std::filesystem;

/// Where this program's own loader looks without a cache. That ends with the system's folders.
std::vector<std::string> loaderFolders() {
  void* program = dlopen(nullptr, RTLD_LAZY);
  Dl_serinfo sizes{};
  if (program == nullptr || dlinfo(program, RTLD_DI_SERINFOSIZE, &sizes) != 0) return {};
  std::vector<Dl_serinfo> buffer(sizes.dls_size / sizeof sizes + 1, sizes);
  if (dlinfo(program, RTLD_DI_SERINFO, buffer.data()) != 0) return {};
  const Dl_serpath* paths = buffer.front().dls_serpath;
  std::vector<std::string> folders;
  for (unsigned i = 0; i < sizes.dls_cnt; ++i) folders.emplace_back(paths[i].dls_name);
  return folders;
}

std::vector<std::string> foldersIn(std::string list, const std::string& object) {
  const std::string origin = fs::path(object).parent_path();
  for (const std::string_view token : {"${ORIGIN}", "$ORIGIN"}) {
    for (auto at = list.find(token); at != std::string::npos; at = list.find(token, at + origin.size())) {
      list.replace(at, token.size(), origin);
    }
  }
  return splitList(list, ':');
}

/// From lines such as "libc.so.6 (libc6,x86-64) => /lib/libc.so.6". A system without ldconfig has no cache.
std::multimap<std::string, std::string> loaderCache() try {
  constexpr std::string_view kArrow = ") => ";
  std::multimap<std::string, std::string> cache;
  for (const std::string& line : splitList(runProcess({{"/sbin/ldconfig", "-p"}, 60, {}}).answers, '\n')) {
    const std::size_t arrow = line.find(kArrow);
    if (arrow != std::string::npos)
      cache.emplace(trimmed(line.substr(0, line.find(" ("))), line.substr(arrow + kArrow.size()));
  }
  return cache;
} catch (const Error&) {
  return {};
}

}  // namespace

std::string realPath(const std::string& path) {
  std::error_code failure;
  const fs::path real = fs::canonical(path, failure);
  return failure ? path : real.string();
}

Copy* addCopy(std::vector<Copy>& copies, const std::string& path, Route route, const std::string& via) {
  const std::string real = realPath(path);
  const auto listed = std::ranges::find_if(copies, [&](const Copy& copy) { return copy.path == real; });
  if (listed != copies.end()) return &*listed;
  if (!ElfFile::read(real)) return nullptr;
  copies.push_back({real, route, via});
  return &copies.back();
}

std::vector<std::string> placesIn(const VariableValues& values, const std::string& name) {
  std::string list = values.contains(name) ? values.at(name) : "";
  std::ranges::replace(list, name == "LD_PRELOAD" ? ' ' : ';', ':');
  return splitList(list, ':');
}

Search::Search(const VariableValues& values)
    : preloads_(placesIn(values, "LD_PRELOAD")),
      libraryPath_(placesIn(values, "LD_LIBRARY_PATH")),
      cache_(loaderCache()),
      systemFolders_(loaderFolders()) {}

std::vector<Copy> Search::copiesOf(const std::string& soname, std::span<const ElfFile> objects) const {
  std::vector<Copy> copies;
  const auto lookIn = [&](const std::vector<std::string>& folders, Route route, const std::string& via) {
    for (const std::string& folder : folders) addCopy(copies, fs::path(folder) / soname, route, via);
  };
  const auto lookInOwn = [&](std::string ElfFile::*list, Route route, const std::string& tag) {
    for (const ElfFile& object : objects) {
      if (std::find(object.needed.begin(), object.needed.end(), soname) == object.needed.end()) continue;
      lookIn(foldersIn(object.*list, object.path), route, tag + " of " + fs::path(object.path).filename().string());
    }
  };
  for (const std::string& path : preloads_) {
    const auto elf = ElfFile::read(path);
    if (elf && elf->soname == soname) addCopy(copies, path, Route::kPreload, "LD_PRELOAD");
  }
  lookInOwn(&ElfFile::rpath, Route::kRpath, "RPATH");
  lookIn(libraryPath_, Route::kLibraryPath, "LD_LIBRARY_PATH");
  lookInOwn(&ElfFile::runpath, Route::kRunpath, "RUNPATH");
  for (auto [entry, end] = cache_.equal_range(soname); entry != end; ++entry) {
    addCopy(copies, entry->second, Route::kCache, "ld.so.cache");
  }
  lookIn(systemFolders_, Route::kSystem, "system folder");
  return copies;
}

}  // namespace crossdock::tools::doctor
