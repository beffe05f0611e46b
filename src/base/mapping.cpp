#include "base/mapping.hpp"

#include <fmt/core.h>
#include <sys/mman.h>
#include <unistd.h>

namespace crossdock::base {

Mapping::Mapping(int fd, std::uint64_t offset, std::size_t bytes, OnFork onFork) {
  const int flags = fd < 0 ? MAP_PRIVATE | MAP_ANONYMOUS : MAP_SHARED | MAP_NORESERVE;
  void* address = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, flags, fd, static_cast<off_t>(offset));
  if (address == MAP_FAILED) throwSystemError(fmt::format("mapping {} bytes", bytes));
  bytes_ = {static_cast<std::byte*>(address), bytes};
  // All three are advice; a kernel that declines any of them still works.
  madvise(address, bytes, MADV_DONTDUMP);
  if (fd < 0) madvise(address, bytes, MADV_HUGEPAGE);
  if (onFork == OnFork::kDrop) madvise(address, bytes, MADV_DONTFORK);
}

Mapping& Mapping::operator=(Mapping&& other) noexcept {
  std::swap(bytes_, other.bytes_);
  std::swap(birthplace_, other.birthplace_);
  return *this;
}

Mapping::~Mapping() {
  // In a forked child the addresses may belong to something else by now.
  if (!bytes_.empty() && !birthplace_.forked()) munmap(bytes_.data(), bytes_.size());
}

Mapping Mapping::shared(const Descriptor& file, std::uint64_t offset, std::size_t bytes, OnFork onFork) {
  return {file.get(), offset, bytes, onFork};
}

Mapping Mapping::anonymous(std::size_t bytes) { return {-1, 0, bytes, OnFork::kDrop}; }

std::size_t pageBytes() {
  static const auto bytes = static_cast<std::size_t>(sysconf(_SC_PAGESIZE));
  return bytes;
}

}  // namespace crossdock::base
