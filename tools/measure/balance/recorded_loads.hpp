#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "measure/workload/routing_file.hpp"

namespace crossdock::tools {

struct LayerLoads {
  std::optional<std::string> layer{};
  std::vector<std::int64_t> loads{};  ///< Per expert. Equally many in every layer.
};

struct RecordedLoads {
  std::vector<LayerLoads> layers{};
  std::optional<int> ranks{};  ///< Of the job that a report is from.
  std::vector<std::string> notes{};
};

/// Reads a routing file, a JSON report with `expert_loads`, or SGLang's counts. Without `experts`, there are as many as
/// the file names. Throws kInvalidArgument.
[[nodiscard]] RecordedLoads readRecordedLoads(const std::string& path, const RowChoice& choice,
                                              std::optional<int> experts);

}  // namespace crossdock::tools
