#pragma once

// What the soak's processes tell their parent, in memory that they all share.

#include <unistd.h>

#include <array>
#include <atomic>
#include <cstdint>
#include <string>

#include "soak/schedule.hpp"
#include "support/footprint.hpp"

namespace crossdock::test::soak {

struct Scoreboard {
  using Count = std::atomic<std::int64_t>;

  /// A sign of life, and the place of a hang.
  struct alignas(64) Pulse {
    Count phases;
    std::atomic<CallKind> kind;
    std::atomic<Phase> phase;
  };

  struct Veteran {
    Count roundsDone;
    Footprint growth;  ///< Since before its first round. Written before `roundsDone`.
  };

  Count roundsBegun;
  std::atomic<std::size_t> round;  ///< Written before `roundsBegun`.
  std::array<Pulse, kMaxSeats> pulses;
  std::array<Veteran, kVeterans> veterans;

  // The first veteran keeps the totals, so a collective call counts once.
  std::array<Count, 3> callsByWire;
  Count callsAmongDeaths;  ///< Those that came after a stage's own, and were checked.
  Count kills;
  Count maskedKills;
  Count shrinks;
  Count exchanges;
  std::atomic<double> slowestNotice;  ///< Seconds from a death to the error that names it.

  std::atomic_flag failing;
  std::atomic<bool> failed;  ///< `failure` is complete.
  std::array<char, 4096> failure;

  [[nodiscard]] std::int64_t calls() const { return callsByWire[0] + callsByWire[1] + callsByWire[2]; }

  /// Only the first failure is kept, since later ones follow from it.
  void record(const std::string& text) {
    if (failing.test_and_set()) return;
    text.copy(failure.data(), failure.size() - 1);
    failed = true;
  }

  /// For a rank. It then waits for its parent's SIGKILL, since exiting would be another fault for its peers to report.
  [[noreturn]] void fail(const std::string& text) {
    record(text);
    for (;;) pause();
  }
};

}  // namespace crossdock::test::soak
