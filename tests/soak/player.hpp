#pragma once

#include <cstdint>

#include "soak/schedule.hpp"
#include "soak/scoreboard.hpp"

namespace crossdock::test::soak {

/// A fault that the soak commits on purpose, to prove that it notices.
enum class Plant : std::uint8_t { kNone, kBit, kHang, kCrash, kDescriptor, kThread, kMapping, kMemory, kLease, kRoute };

struct Rules {
  double patienceSeconds = 120;  ///< How long no rank may change phase. The library's own deadline is half of it.
  Plant plant = Plant::kNone;
};

/// Plays one seat of a round in this process. Never returns if it dies or finds a fault.
void play(const Round& round, int seat, const Rules& rules, Board& board, Scoreboard& score);

}  // namespace crossdock::test::soak
