#pragma once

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

}  // namespace crossdock::tools::job
