#pragma once

// The page that --report writes: one file, with no script and nothing to fetch.

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "common/input/settings.hpp"
#include "common/report.hpp"
#include "measure/page/activity.hpp"

namespace crossdock::tools {

/// A figure that stands out.
struct Tile {
  std::string label;
  std::string value;
  std::string detail{};
  bool isBad = false;
};

/// Something that makes a round trip, and how long it took.
struct Contender {
  std::string name;
  std::string note;                 ///< How it was measured, or why it was not.
  std::optional<double> seconds{};  ///< Nothing if it was not.
};

/// One set of round trips. A page has a tab for each.
struct View {
  std::string label;
  std::string caption{};
  std::vector<Tile> tiles{};
  std::vector<Contender> contenders{};  ///< This run first. Empty if it was not timed.
  Activity activity{};
  std::size_t bytesPerRow = 0;  ///< That dispatch delivers.
};

struct Page {
  std::string command;
  std::vector<std::string> job{};  ///< Lines that say what ran where.
  std::vector<std::string> problems{};
  std::vector<Tile> tiles{};
  std::vector<View> views{};  ///< The last is shown first.
};

[[nodiscard]] std::string toHtml(const Page& page, const Report& report, const Settings& settings);
/// For a run that `error` stopped.
[[nodiscard]] std::string toHtml(std::string_view command, const Error& error, const Report& report,
                                 const Settings& settings);
/// What holds the page's place during a run, so that one which is killed leaves no earlier verdict behind.
[[nodiscard]] std::string unfinishedHtml(std::string_view command);

}  // namespace crossdock::tools
