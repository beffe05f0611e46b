#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

namespace crossdock::tools {

/// Recorded routing: either a trace of tokens, or how often each expert was chosen.
struct RoutingFile {
  int topk = 0;                   ///< A trace's slots per token; 0 for loads.
  std::vector<std::int32_t> ids;  ///< A trace: [tokens, topk].
  std::vector<float> weights;     ///< Like `ids`, or empty if the trace has none.
  std::vector<double> loads;      ///< Per expert: the sum of all rows that name it.

  std::optional<std::string> layer;  ///< Set if its rows were picked by their layer.
  std::int64_t rows = 0;
  bool repeatsExperts = false;  ///< Loads: some expert has several rows.
  int highestExpert = -1;
  std::int64_t lineOfHighest = 0;

  [[nodiscard]] bool isTrace() const { return topk > 0; }
  /// Its kind, size and checksum, which are equal for files that route alike.
  [[nodiscard]] std::string describe() const;
};

/// Picks rows by the columns of these names. A file without layers has all its rows in every layer.
struct RowChoice {
  std::optional<std::string> layer{};
  std::optional<std::string> domain{};
};

/// The chosen rows, of all layers together. Throws kInvalidArgument.
[[nodiscard]] RoutingFile readRoutingFile(const std::string& path, const RowChoice& choice = {});
/// Likewise each layer by itself, in the file's order, from the `text` that readTextFile() has made of it.
[[nodiscard]] std::vector<RoutingFile> parseRoutingLayers(const std::string& path, std::string text,
                                                          const RowChoice& choice);

}  // namespace crossdock::tools
