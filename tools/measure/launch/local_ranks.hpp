#pragma once

#include <chrono>
#include <functional>
#include <optional>
#include <vector>

#include "crossdock/group.hpp"
#include "measure/launch/outcome.hpp"

namespace crossdock::tools {

struct LocalResult {
  std::optional<Outcome> outcome{};  ///< Rank 0's report, or the first cause of failure. Nothing if time ran out.
  std::vector<int> bystanders{};     ///< The ranks that only noticed that failure.
  std::vector<int> unfinished{};     ///< The ranks that had to be killed.
};

/// Runs `body` in `ranks` forked processes, and returns when all are gone. They also end if this process does.
/// The caller has no other threads.
[[nodiscard]] LocalResult runLocalRanks(int ranks, double timeoutSeconds,
                                        std::chrono::steady_clock::time_point deadline,
                                        const std::function<Report(const Group&)>& body);

}  // namespace crossdock::tools
