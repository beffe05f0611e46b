#include "common/document/atomic_file.hpp"

#include <fcntl.h>
#include <fmt/core.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <cstring>
#include <filesystem>
#include <random>

#include "common/text.hpp"
#include "crossdock/error.hpp"

namespace crossdock::tools {
namespace {

bool writeAll(int file, std::string_view content) {
  while (!content.empty()) {
    const ssize_t written = ::write(file, content.data(), content.size());
    if (written < 0 && errno != EINTR) return false;
    if (written > 0) content.remove_prefix(static_cast<std::size_t>(written));
  }
  return true;
}

}  // namespace

void writeFileAtomically(const std::string& path, std::string_view content) {
  namespace fs = std::filesystem;
  struct stat old {};
  const bool exists = ::stat(path.c_str(), &old) == 0;
  if (exists && !S_ISREG(old.st_mode)) rejectInput(fmt::format("{} is not an ordinary file; name one", path));
  std::error_code failure;
  const fs::path target = exists ? fs::canonical(path, failure) : fs::absolute(path, failure);
  if (failure) rejectInput(fmt::format("cannot write {}: {}", inQuotes(path), failure.message()));

  // A rename is atomic only within a file system, so the draft lies beside the target.
  const fs::path draft = target.parent_path() / fmt::format(".crossdock-{:08x}.tmp", std::random_device()());
  const int file = ::open(draft.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
  if (file < 0) rejectInput(fmt::format("cannot write {}: {}", path, std::strerror(errno)));
  int cause = 0;
  if ((exists && ::fchmod(file, old.st_mode & 0777) != 0) || !writeAll(file, content) || ::fsync(file) != 0)
    cause = errno;
  if (::close(file) != 0 && cause == 0) cause = errno;
  if (cause == 0 && ::rename(draft.c_str(), target.c_str()) != 0) cause = errno;
  if (cause == 0) return;
  ::unlink(draft.c_str());
  throw Error(ErrorCode::kSystem, fmt::format("cannot write {}, which is unchanged: {}", path, std::strerror(cause)));
}

}  // namespace crossdock::tools
