#include "common/progress.hpp"

#include <sys/ioctl.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <string_view>

namespace crossdock::tools {

void showProgress(std::string line) {
  const char* kind = std::getenv("TERM");
  winsize size{};
  if (ioctl(STDERR_FILENO, TIOCGWINSZ, &size) != 0 || (kind != nullptr && std::string_view(kind) == "dumb")) return;
  // Negative for a terminal that does not control this process, as under a launcher that starts new sessions.
  if (const pid_t foreground = tcgetpgrp(STDERR_FILENO); foreground >= 0 && foreground != getpgrp()) return;
  // A line that wraps could not be erased.
  if (size.ws_col > 0 && line.size() >= size.ws_col) line.resize(size.ws_col - 1);
  std::fprintf(stderr, "\r\x1b[K%s", line.c_str());
}

}  // namespace crossdock::tools
