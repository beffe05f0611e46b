#pragma once

// Charts in SVG. However much data they get, their size is bounded: neighbours then share a mark, which shows the
// largest of them, so that one bad rank or expert is not averaged away.

#include <functional>
#include <span>
#include <string>

#include "measure/page/html.hpp"

namespace crossdock::tools {

/// A value for each pair of ranks.
struct RankMap {
  static constexpr int kMostCells = 64;  ///< Along a side.

  const char* colour;  ///< A class of the style sheet.
  const char* rowTitle;
  const char* columnTitle;
  std::span<const int> nodeOfRank;
  std::function<double(int row, int column)> value;
  std::function<std::string(double)> format;
  std::function<std::string(int row, int column)> describe;

  /// How many ranks share a row or column.
  [[nodiscard]] int ranksPerCell() const { return (static_cast<int>(nodeOfRank.size()) - 1) / kMostCells + 1; }
};

/// A heat map, under bars for its columns' sums.
[[nodiscard]] Html drawMap(const RankMap& map);

struct Columns {
  static constexpr int kMost = 256;

  double width;
  const char* title;  ///< Of the horizontal axis.
  std::span<const double> values;
  std::function<bool(int)> isPale;
  std::function<std::string(int)> describe;
};

/// Upright bars, with a line at their mean.
[[nodiscard]] Html drawColumns(const Columns& columns);

/// Three significant digits, or all that come before the point: "0.25", "12.5" or "16,384".
[[nodiscard]] std::string formatAmount(double amount);
/// "850 ns", "12.5 µs", "1.25 ms" or "2.00 s".
[[nodiscard]] std::string formatSeconds(double seconds);

}  // namespace crossdock::tools
