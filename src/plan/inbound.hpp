#pragma once

// Step two of planning: an owner turns every source's counts into final addresses by prefix sums.

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "crossdock/reduction.hpp"

namespace crossdock::plan {

/// The options that shape an output; see DispatchOptions.
struct Shape {
  Layout layout = Layout::kExpert;
  std::int64_t alignment = 1;
  std::optional<std::int64_t> capacity{};
  std::optional<std::int64_t> expertStride{};
};

/// An amount of arrivals. A *record* describes one received token.
struct Load {
  std::int64_t rows = 0;  ///< Without padding. With an expert stride, for any one expert.
  std::int64_t records = 0;

  [[nodiscard]] bool fitsIn(const Load& room) const { return rows <= room.rows && records <= room.records; }
};

struct RowRange {
  std::int64_t first;
  std::int64_t count;
};

/// What an output needs of memory.
struct Extent {
  std::int64_t rows = 0;  ///< Tails included.
  std::int64_t records = 0;
  std::vector<RowRange> filled{};  ///< The rows that are not tails.
};

/// An extent that holds any arrivals within `load`, which is first cut down to what a fixed capacity admits.
[[nodiscard]] Extent extentFor(Load& load, const Shape& shape, std::size_t experts);

struct Inbound {
  Inbound() = default;
  Inbound(int ranks, std::size_t localExperts);

  /// Takes the counts of one source. Sources never heard count as empty. Throws kProtocol if they are impossible.
  void add(int source, std::int32_t tokens, std::span<const std::int32_t> selections);
  /// Fills the rest. Throws kOverflow.
  void arrange(const Shape& shape);

  [[nodiscard]] std::size_t experts() const { return counts.size(); }
  /// Appends where the rows of `source` go: its first record and their number, and then, in the expert layout, each
  /// expert's first row and each expert's number of rows.
  void appendShare(int source, std::vector<std::int32_t>& shares) const;
  [[nodiscard]] std::vector<RowRange> rowsOf(int source) const;

  std::vector<std::int32_t> countsFrom;    ///< [ranks, local experts]: as long as the list of all experts.
  std::vector<std::int32_t> startsFrom;    ///< Likewise. Empty in the rank layout.
  std::vector<std::int32_t> sourceStarts;  ///< [ranks + 1], in records.
  std::vector<std::int64_t> counts;
  std::vector<std::int64_t> expertStarts;
  Extent extent;
};

}  // namespace crossdock::plan
