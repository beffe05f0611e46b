// The user's key, from which a job's token is made unless CROSSDOCK_TOKEN gives one.

#include <fcntl.h>
#include <fmt/format.h>
#include <sys/random.h>
#include <sys/stat.h>
#include <unistd.h>

#include <array>
#include <cstdlib>

#include "common/job/rendezvous.hpp"
#include "common/text.hpp"

namespace crossdock::tools::job {
namespace {

constexpr std::size_t kKeyDigits = 64;

bool isPrivate(const struct stat& status) {
  return status.st_uid == geteuid() && (status.st_mode & (S_IRWXG | S_IRWXO)) == 0;
}

/// A link appears whole or not at all, on NFS too, and only the first succeeds.
void offerKey(const std::filesystem::path& file) {
  std::array<std::uint8_t, kKeyDigits / 2> bits{};
  if (getrandom(bits.data(), bits.size(), 0) != std::ssize(bits)) hooks::throwSystemError("getrandom");
  const std::string key = fmt::format("{:02x}\n", fmt::join(bits, ""));
  std::string draft = file.string() + ".XXXXXX";
  const auto written = hooks::Descriptor::checked(mkostemp(draft.data(), O_CLOEXEC), "making " + file.string());
  struct stat status {};
  if (fstat(written.get(), &status) != 0 || !isPrivate(status)) {
    unlink(draft.c_str());
    throw Error(ErrorCode::kSystem, fmt::format("the file system of {} cannot keep it private", file.string()));
  }
  const bool stands = write(written.get(), key.data(), key.size()) == std::ssize(key) && fsync(written.get()) == 0 &&
                      (link(draft.c_str(), file.c_str()) == 0 || errno == EEXIST);
  const int failure = errno;
  unlink(draft.c_str());
  errno = failure;
  if (!stands) hooks::throwSystemError("writing " + file.string());
}

}  // namespace

std::string keyIn(const std::filesystem::path& folder) {
  const std::filesystem::path file = folder / "key";
  if (access(file.c_str(), F_OK) != 0) {
    mkdir(folder.c_str(), S_IRWXU);
    offerKey(file);
  }
  const auto opened = hooks::Descriptor::checked(open(file.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK | O_NOFOLLOW),
                                                 "reading " + file.string());
  struct stat status {};
  const bool isOwn = fstat(opened.get(), &status) == 0 && isPrivate(status);
  std::string key(kKeyDigits, '\0');
  if (!isOwn || read(opened.get(), key.data(), key.size()) != std::ssize(key)) {
    rejectInput(
        fmt::format("{}, which admits ranks to your jobs, {}; delete it to get a new one, or set CROSSDOCK_TOKEN",
                    file.string(), isOwn ? "is too short" : "is not yours alone"));
  }
  return key;
}

std::string userKey() {
  std::string obstacle = "HOME is unset";
  try {
    const char* const home = std::getenv("HOME");
    if (home != nullptr && *home != '\0') return keyIn(std::filesystem::path(home) / ".crossdock");
  } catch (const Error& error) {
    if (error.code() == ErrorCode::kInvalidArgument) throw;
    obstacle = error.what();
  }
  const std::string local = fmt::format("/tmp/crossdock-{}", geteuid());
  mkdir(local.c_str(), S_IRWXU);
  struct stat status {};
  if (lstat(local.c_str(), &status) != 0 || !isPrivate(status)) {
    rejectInput(
        fmt::format("the job needs a secret, but {}, and {} is not yours alone; set CROSSDOCK_TOKEN", obstacle, local));
  }
  fmt::print(stderr, "crossdock: {}, so the job's key is in {}, and serves this machine alone\n", obstacle, local);
  return keyIn(local);
}

}  // namespace crossdock::tools::job
