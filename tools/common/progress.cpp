#include "common/progress.hpp"

#include <fmt/core.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include <algorithm>
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <utility>

namespace crossdock::tools {
namespace {

bool terminalIsOurs() {
  const char* kind = std::getenv("TERM");
  if (isatty(STDERR_FILENO) == 0 || (kind != nullptr && std::string_view(kind) == "dumb")) return false;
  // Negative for a terminal that does not control this process, as under a launcher that starts new sessions.
  const pid_t foreground = tcgetpgrp(STDERR_FILENO);
  return foreground < 0 || foreground == getpgrp();
}

std::size_t terminalColumns() {
  winsize size{};
  return ioctl(STDERR_FILENO, TIOCGWINSZ, &size) == 0 && size.ws_col > 0 ? size.ws_col : 80;
}

std::string describeTimeLeft(double spentSeconds, double fraction) {
  if (spentSeconds < 1 || fraction < 0.01) return "";  // Too early to tell.
  const long left = std::lround(std::ceil(spentSeconds * (1 - fraction) / fraction));
  return left < 100 ? fmt::format(", {} s left", left) : fmt::format(", {} min left", (left + 30) / 60);
}

}  // namespace

std::string_view progressEraser() { return terminalIsOurs() ? "\r\x1b[K" : ""; }

Progress::Progress(bool enabled) : enabled_(enabled && isatty(STDERR_FILENO) != 0), begunAt_(Clock::now()) {}

void Progress::begin(std::string stage) {
  if (!enabled_) return;
  stage_ = std::move(stage);
  begunAt_ = Clock::now();
  draw(stage_);
}

void Progress::advance(double fraction, std::string_view detail) {
  constexpr std::size_t kBarColumns = 20;
  if (!enabled_ || Clock::now() - drawnAt_ < std::chrono::milliseconds(100)) return;
  fraction = fraction > 0 ? std::min(fraction, 1.0) : 0;
  const std::string bar(static_cast<std::size_t>(fraction * kBarColumns), '#');
  const double spent = std::chrono::duration<double>(Clock::now() - begunAt_).count();
  draw(fmt::format("{} [{:.<{}}] {}%{}{}{}", stage_, bar, kBarColumns, static_cast<int>(fraction * 100),
                   describeTimeLeft(spent, fraction), detail.empty() ? "" : "; ", detail));
}

void Progress::erase() {
  if (visible_) draw("");
}

void Progress::draw(std::string line) {
  drawnAt_ = Clock::now();
  const std::string_view eraser = progressEraser();
  if (eraser.empty()) return;
  // A line that wraps, or that holds a control character, could not be erased.
  line.resize(std::min(line.size(), terminalColumns() - 1));
  for (char& each : line) each = each >= ' ' && each <= '~' ? each : '?';
  visible_ = !line.empty();
  line.insert(0, eraser);
  std::fwrite(line.data(), 1, line.size(), stderr);
}

}  // namespace crossdock::tools
