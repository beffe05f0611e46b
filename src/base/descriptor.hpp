#pragma once

#include <cstdint>
#include <string_view>
#include <utility>

namespace crossdock::base {

/// Remembers the process that made an object, which is dead weight in a forked child.
class Birthplace {
 public:
  Birthplace();
  [[nodiscard]] bool forked() const;

 private:
  std::uint64_t generation_;
};

/// Owns a file descriptor. A forked child finds it closed, so the child keeps no peer's connection or heap alive.
class Descriptor {
 public:
  Descriptor() = default;
  /// Takes over `fd`; a negative one gives an empty Descriptor and leaves errno alone.
  explicit Descriptor(int fd);
  Descriptor(Descriptor&& other) noexcept : fd_(std::exchange(other.fd_, -1)), birthplace_(other.birthplace_) {}
  Descriptor& operator=(Descriptor&& other) noexcept;
  Descriptor(const Descriptor&) = delete;
  Descriptor& operator=(const Descriptor&) = delete;
  ~Descriptor() { reset(); }

  /// Takes over the result of the system call `what`, or throws its error.
  [[nodiscard]] static Descriptor checked(int fd, std::string_view what);

  [[nodiscard]] int get() const { return fd_; }
  explicit operator bool() const { return fd_ >= 0; }
  void reset();

 private:
  int fd_ = -1;
  Birthplace birthplace_;
};

/// Throws errno as an Error, with a remedy where one is known.
[[noreturn]] void throwSystemError(std::string_view what);

}  // namespace crossdock::base
