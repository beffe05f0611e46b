#pragma once

#include <vector>

namespace crossdock::tools {

/// The CPUs that this process may use, with those of one core, and then of one socket, next to each other.
[[nodiscard]] std::vector<int> cpusByCore();

/// Confines this process to rank `rank`'s equal share of `cpus`, if there are enough for all `ranks`.
void pinToShare(const std::vector<int>& cpus, int rank, int ranks);

}  // namespace crossdock::tools
