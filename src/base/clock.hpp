#pragma once

#include <chrono>

namespace crossdock::base {

using Clock = std::chrono::steady_clock;

[[nodiscard]] inline Clock::duration fromSeconds(double seconds) {
  return std::chrono::duration_cast<Clock::duration>(std::chrono::duration<double>(seconds));
}

[[nodiscard]] inline double toSeconds(Clock::duration duration) {
  return std::chrono::duration<double>(duration).count();
}

}  // namespace crossdock::base
