#include "fuzz/target.hpp"

#include <cstdio>
#include <cstdlib>
#include <filesystem>
#include <fstream>

#include "crossdock/environment.hpp"

namespace crossdock::fuzz {
namespace {

struct Refused {};

Targets listTargets() {
  // The user's settings must not steer a parser.
  for (const VariableInfo& info : variables()) unsetenv(std::string(info.name).c_str());
  Targets all;
  for (const auto list : {messageTargets, ringTargets, linkTargets, exchangeTargets, nodeTargets, rendezvousTargets,
#ifdef CROSSDOCK_FUZZ_PROGRAM
                          documentTargets, recipeTargets, launchTargets, machineTargets
#endif
       }) {
    for (Target& target : list()) all.push_back(std::move(target));
  }
  return all;
}

}  // namespace

const Targets& allTargets() {
  static const Targets all = listTargets();
  return all;
}

const Target& findTarget(std::string_view name) {
  std::string names;
  for (const Target& target : allTargets()) {
    if (target.name == name) return target;
    names.append(" ").append(target.name);
  }
  std::fprintf(stderr, "There is no target \"%s\"; choose from:%s\n", std::string(name).c_str(), names.c_str());
  std::exit(64);
}

bool feed(const Target& target, std::string_view input) {
  // In a block of its own size, so that ASan sees any read beyond it.
  const std::vector<char> exact(input.begin(), input.end());
  try {
    target.parse({exact.data(), exact.size()});
    return true;
  } catch (const Error& error) {
    check(error.code() == target.refusal, (std::string("this has the target's code: ") + error.what()).c_str());
  } catch (const Refused&) {
    return false;
  }
  return false;
}

void check(bool holds, const char* what) {
  if (holds) return;
  std::fprintf(stderr, "expected that %s\n", what);
  std::abort();
}

void refuseUnless(bool accepted) {
  if (!accepted) throw Refused();
}

const std::string& scratchFolder() {
  static const struct Folder {
    Folder() { check(mkdtemp(path.data()) != nullptr, "a temporary folder can be made"); }
    ~Folder() {
      std::error_code ignored;
      std::filesystem::remove_all(path, ignored);
    }
    std::string path = std::filesystem::temp_directory_path() / "crossdock-fuzz-XXXXXX";
  } folder;
  return folder.path;
}

std::string scratchFile(const std::string& name, std::string_view bytes) {
  const std::filesystem::path path = std::filesystem::path(scratchFolder()) / name;
  // Some file systems write a file to disk at once if it is truncated and filled again.
  if (!std::filesystem::remove(path)) std::filesystem::create_directories(path.parent_path());
  std::ofstream file(path, std::ios::binary);
  check(static_cast<bool>(file << bytes << std::flush), "a temporary file can be written");
  return path;
}

Inputs piecesOf(std::string_view text, char separator) {
  Inputs pieces(1);
  for (const char letter : text) {
    if (letter == separator) {
      pieces.emplace_back();
    } else {
      pieces.back() += letter;
    }
  }
  return pieces;
}

}  // namespace crossdock::fuzz
