#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <string>

#include "crossdock/cuda.hpp"
#include "crossdock/group.hpp"

namespace crossdock::bench {

/// A communicator of an NCCL that is loaded at run time, so that the benchmark builds and runs without one.
class Nccl {
 public:
  /// Collective, with the rank's context current. Throws kUnavailable if the library cannot be loaded.
  Nccl(const std::string& path, const Group& group);

  /// Such as "NCCL 2.28.9".
  [[nodiscard]] std::string name() const;
  /// Each tensor holds the rows for, or from, one rank after another.
  void allToAll(const Tensor& from, std::span<const std::int64_t> rowsTo, const Tensor& to,
                std::span<const std::int64_t> rowsFrom) const;

 private:
  template <typename... Arguments>
  void call(const char* function, Arguments... arguments) const;

  void* library_;
  std::shared_ptr<void> communicator_;
};

}  // namespace crossdock::bench
