#include "measure/page/charts.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <numeric>
#include <vector>

namespace crossdock::tools {
namespace {

double shareOf(double value, double most) { return most > 0 ? value / most : 0; }

/// The index of the largest of `values` in each run of `run`.
std::vector<int> peaksOf(std::span<const double> values, int run) {
  std::vector<int> peaks;
  for (int i = 0; i < std::ssize(values); ++i) {
    if (i % run == 0) peaks.push_back(i);
    if (values[i] > values[peaks.back()]) peaks.back() = i;
  }
  return peaks;
}

/// A power of two that leaves at most `most` labels.
int labelStep(int count, int most) {
  return static_cast<int>(std::bit_ceil(static_cast<unsigned>(count - 1) / most + 1));
}

Html label(double x, double y, const char* anchor, const Html& text) {
  return html(R"(<text x="{}" y="{}" text-anchor="{}">{}</text>)", x, y, anchor, text);
}

class MapDrawing {
 public:
  explicit MapDrawing(const RankMap& map)
      : map_(map),
        ranks_(static_cast<int>(map.nodeOfRank.size())),
        run_(map.ranksPerCell()),
        cells_((ranks_ - 1) / run_ + 1),
        cell_(kSide / cells_),
        peaks_(static_cast<std::size_t>(cells_) * cells_),
        columnSums_(ranks_) {
    for (int row = 0; row < ranks_; ++row) {
      for (int column = 0; column < ranks_; ++column) {
        const double value = map.value(row, column);
        Peak& peak = peaks_[row / run_ * cells_ + column / run_];
        if (value > peak.value) peak = {value, row, column};
        columnSums_[column] += value;
        most_ = std::max(most_, value);
      }
    }
  }

  [[nodiscard]] Html draw() const {
    return html(R"(<svg class="map {}" viewBox="0 0 520 {}" role="img" aria-label="{} by {}">{}{}{}{}{}</svg>)",
                map_.colour, kTop + kSide + 40, map_.rowTitle, map_.columnTitle, sums(), cells(), nodeBorders(), axes(),
                legend());
  }

 private:
  static constexpr double kLeft = 52;
  static constexpr double kTop = 42;
  static constexpr double kSide = 384;

  struct Peak {
    double value = 0;
    int row = 0;
    int column = 0;
  };

  [[nodiscard]] double offsetOf(double rank) const { return rank / run_ * cell_; }
  [[nodiscard]] double gap() const { return cells_ <= 16 ? 2 : cells_ <= 32 ? 1 : 0; }

  [[nodiscard]] Html sums() const {
    constexpr double kHeight = 32;
    const double most = *std::max_element(columnSums_.begin(), columnSums_.end());
    Html bars = label(kLeft - 8, kTop - 8, "end", "sum");
    for (const int rank : peaksOf(columnSums_, run_)) {
      const double height = kHeight * shareOf(columnSums_[rank], most);
      bars += html(R"(<rect class="sum" x="{}" y="{}" width="{}" height="{}"><title>{} {}: {} in all</title></rect>)",
                   kLeft + offsetOf(rank - rank % run_), kTop - 6 - height, cell_ - gap(), height, map_.columnTitle,
                   rank, map_.format(columnSums_[rank]));
    }
    return bars += label(kLeft + kSide + 10, kTop - 6 - kHeight + 9, "start", map_.format(most));
  }

  [[nodiscard]] Html cells() const {
    Html marks = html(R"(<rect class="ground" x="{}" y="{}" width="{}" height="{}"/>)", kLeft, kTop, kSide - gap(),
                      kSide - gap());
    for (int row = 0; row < cells_; ++row) {
      for (int column = 0; column < cells_; ++column) {
        const Peak& peak = peaks_[row * cells_ + column];
        if (peak.value <= 0) continue;
        const double x = kLeft + column * cell_;
        const double y = kTop + row * cell_;
        const double size = cell_ - gap();
        const double share = shareOf(peak.value, most_);
        marks += html(R"(<rect x="{}" y="{}" width="{}" height="{}" fill-opacity="{}"><title>{}</title></rect>)", x, y,
                      size, size, share, map_.describe(peak.row, peak.column));
        if (cells_ > 8) continue;
        marks += html(R"(<text class="{}" x="{}" y="{}">{}</text>)", share > 0.62 ? "value deep" : "value",
                      x + size / 2, y + size / 2 + 4, map_.format(peak.value));
      }
    }
    return marks;
  }

  [[nodiscard]] Html nodeBorders() const {
    std::vector<int> firsts;
    for (int rank = 1; rank < ranks_; ++rank) {
      if (map_.nodeOfRank[rank] != map_.nodeOfRank[rank - 1]) firsts.push_back(rank);
    }
    Html lines;
    if (firsts.size() >= RankMap::kMostCells / 4) return lines;  // They would hide the cells.
    for (const int rank : firsts) {
      const double at = offsetOf(rank) - gap() / 2;
      lines += html(R"(<path class="border" d="M{} {}v{}M{} {}h{}"/>)", kLeft + at, kTop, kSide - gap(), kLeft,
                    kTop + at, kSide - gap());
    }
    return lines;
  }

  [[nodiscard]] Html axes() const {
    Html text = label(kLeft + kSide / 2, kTop + kSide + 33, "middle", map_.columnTitle);
    text += html(R"svg(<text transform="translate(12 {}) rotate(-90)" text-anchor="middle">{}</text>)svg",
                 kTop + kSide / 2, map_.rowTitle);
    for (int rank = 0; rank < ranks_; rank += labelStep(ranks_, ranks_ > 100 ? 8 : 16)) {
      const double at = offsetOf(rank + 0.5);
      text += label(kLeft + at, kTop + kSide + 14, "middle", rank);
      text += label(kLeft - 8, kTop + at + 4, "end", rank);
    }
    return text;
  }

  [[nodiscard]] Html legend() const {
    constexpr int kSteps = 8;
    constexpr double kStep = 16;
    constexpr double kX = kLeft + kSide + 10;
    Html marks = label(kX, kTop + kSide - kSteps * kStep - 22, "start", map_.format(most_));
    for (int step = 1; step <= kSteps; ++step) {
      marks += html(R"(<rect x="{}" y="{}" width="12" height="{}" fill-opacity="{}"/>)", kX,
                    kTop + kSide - 16 - step * kStep, kStep, shareOf(step, kSteps));
    }
    return marks += label(kX, kTop + kSide - 3, "start", "0");
  }

  const RankMap& map_;
  int ranks_;
  int run_;
  int cells_;
  double cell_;
  std::vector<Peak> peaks_;
  std::vector<double> columnSums_;
  double most_ = 0;
};

}  // namespace

Html drawMap(const RankMap& map) { return MapDrawing(map).draw(); }

Html drawColumns(const Columns& columns) {
  constexpr double kLeft = 52;
  constexpr double kTop = 10;
  constexpr double kHeight = 120;
  const std::span<const double> values = columns.values;
  const auto count = static_cast<int>(values.size());
  const int run = (count - 1) / Columns::kMost + 1;
  const std::vector<int> peaks = peaksOf(values, run);
  const double across = columns.width - kLeft - 8;
  const double pitch = across / static_cast<double>(peaks.size());
  const double most = *std::max_element(values.begin(), values.end());
  const double mean = std::accumulate(values.begin(), values.end(), 0.0) / count;

  Html marks;
  for (int bar = 0; bar < std::ssize(peaks); ++bar) {
    const double height = kHeight * shareOf(values[peaks[bar]], most);
    marks += html(R"(<rect x="{}" y="{}" width="{}" height="{}" fill-opacity="{}"><title>{}</title></rect>)",
                  kLeft + (bar + 0.08) * pitch, kTop + kHeight - height, pitch * 0.84, height,
                  run == 1 && columns.isPale(bar) ? 0.5 : 1, columns.describe(peaks[bar]));
  }
  for (int i = 0; i < count; i += labelStep(count, static_cast<int>(across / (count > 16 ? 44 : 16)))) {
    marks += label(kLeft + (i + 0.5) / run * pitch, kTop + kHeight + 15, "middle", i);
  }
  const double meanY = kTop + kHeight * (1 - shareOf(mean, most));
  marks += html(R"(<path class="mean" d="M{} {}h{}"/>)", kLeft, meanY, across);
  marks += label(kLeft - 6, kTop + 4, "end", formatAmount(most));
  if (meanY > kTop + 13 && meanY < kTop + kHeight - 13) marks += label(kLeft - 6, meanY + 4, "end", formatAmount(mean));
  marks += label(kLeft - 6, kTop + kHeight + 4, "end", "0");
  marks += label(kLeft + across / 2, kTop + kHeight + 32, "middle", columns.title);
  return html(R"(<svg class="green" viewBox="0 0 {} {}" role="img" aria-label="load by {}">{}</svg>)", columns.width,
              kTop + kHeight + 38, columns.title, marks);
}

std::string formatAmount(double amount) {
  if (amount < 99.95) return fmt::format("{:.3g}", amount);
  std::string digits = std::to_string(std::llround(amount));
  for (auto end = std::ssize(digits) - 3; end > 0; end -= 3) digits.insert(end, ",");
  return digits;
}

std::string formatSeconds(double seconds) {
  if (seconds <= 0) return "0";
  double amount = seconds * 1e9;
  for (const std::string_view unit : {"ns", "µs", "ms"}) {
    const int decimals = unit == "ns" || amount >= 99.95 ? 0 : amount >= 9.995 ? 1 : 2;
    if (amount < 999.5) return fmt::format("{:.{}f} {}", amount, decimals, unit);
    amount /= 1000;
  }
  return fmt::format("{:.2f} s", seconds);
}

}  // namespace crossdock::tools
