#include "base/descriptor.hpp"

#include <fmt/core.h>
#include <pthread.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <mutex>
#include <system_error>
#include <vector>

#include "crossdock/error.hpp"

namespace crossdock::base {
namespace {

struct Registry {
  std::mutex mutex;
  std::vector<int> open;
  std::atomic<std::uint64_t> generation{0};
};

// Never destroyed: descriptors may outlive static destructors.
Registry& registry() {
  static Registry* const instance = [] {
    auto* made = new Registry;
    pthread_atfork([] { registry().mutex.lock(); }, [] { registry().mutex.unlock(); },
                   [] {
                     Registry& inherited = registry();
                     for (const int fd : inherited.open) close(fd);
                     inherited.open.clear();
                     ++inherited.generation;
                     inherited.mutex.unlock();
                   });
    return made;
  }();
  return *instance;
}

}  // namespace

Birthplace::Birthplace() : generation_(registry().generation.load(std::memory_order_relaxed)) {}

bool Birthplace::forked() const { return generation_ != registry().generation.load(std::memory_order_relaxed); }

Descriptor::Descriptor(int fd) : fd_(fd) {
  if (fd < 0) return;
  const std::lock_guard lock(registry().mutex);
  registry().open.push_back(fd);
}

Descriptor& Descriptor::operator=(Descriptor&& other) noexcept {
  if (this != &other) {
    reset();
    fd_ = std::exchange(other.fd_, -1);
    birthplace_ = other.birthplace_;
  }
  return *this;
}

Descriptor Descriptor::checked(int fd, std::string_view what) {
  if (fd < 0) throwSystemError(what);
  return Descriptor(fd);
}

void Descriptor::reset() {
  const int fd = std::exchange(fd_, -1);
  if (fd < 0 || birthplace_.forked()) return;
  const std::lock_guard lock(registry().mutex);
  std::erase(registry().open, fd);
  close(fd);
}

void throwSystemError(std::string_view what) {
  const int number = errno;
  const bool outOfMemory = number == ENOMEM || number == ENOSPC || number == EFBIG;
  std::string_view remedy;
  if (number == EMFILE) remedy = "; raise `ulimit -n`";
  if (outOfMemory) remedy = "; free some memory, or raise the container's limit, `ulimit -v` or `ulimit -f`";
  throw Error(outOfMemory ? ErrorCode::kOutOfMemory : ErrorCode::kSystem,
              fmt::format("{} failed: {}{}", what, std::generic_category().message(number), remedy));
}

}  // namespace crossdock::base
