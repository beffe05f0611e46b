#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace crossdock::ops {

/// Recorded routing: either a trace of tokens, or how often each expert was chosen.
struct RoutingFile {
  int topk = 0;                   ///< A trace's slots per token; 0 for loads.
  std::vector<std::int32_t> ids;  ///< A trace: [tokens, topk].
  std::vector<float> weights;     ///< Like `ids`, or empty if the trace has none.
  std::vector<double> loads;      ///< Per expert: the sum of all rows that name it.

  std::int64_t rows = 0;
  bool repeatsExperts = false;  ///< Loads: some expert has several rows.
  int highestExpert = -1;
  std::int64_t lineOfHighest = 0;

  [[nodiscard]] bool isTrace() const { return topk > 0; }
  /// Its kind, size and checksum, which are equal for files that route alike.
  [[nodiscard]] std::string describe() const;
};

/// Throws kInvalidArgument.
[[nodiscard]] RoutingFile readRoutingFile(const std::string& path);

}  // namespace crossdock::ops
