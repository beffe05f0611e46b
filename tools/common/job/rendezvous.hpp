#pragma once

#include <filesystem>
#include <string>

#include "common/job/sockets.hpp"
#include "crossdock/group.hpp"

namespace crossdock::tools::job {

/// Everything that a rank needs to join a job. Only `rank` and `timeoutSeconds` may differ between ranks.
struct Invitation {
  Address address;
  std::string token{};
  std::string jobId{};
  int rank = 0;
  int ranks = 1;
  double timeoutSeconds = 0;
  std::string version = CROSSDOCK_VERSION;
};

/// As tools::joinJob. Returns once all ranks have come.
[[nodiscard]] Group meet(const Invitation& invitation);

/// The random key in `folder`, which only this user can read. Both are made on first use, by any number of processes
/// at once. Throws kSystem if it cannot be had, and kInvalidArgument if others could know it.
[[nodiscard]] std::string keyIn(const std::filesystem::path& folder);
/// The one in the home folder or, where that cannot be written, one that serves this machine alone.
[[nodiscard]] std::string userKey();

}  // namespace crossdock::tools::job
