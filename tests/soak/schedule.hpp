#pragma once

// What a soak does, drawn from its seed before any process starts.

#include <array>
#include <cstdint>
#include <string>
#include <vector>

#include "core/fixture.hpp"
#include "core/random_program.hpp"

namespace crossdock::test::soak {

/// The processes that take a seat in every round, and are never killed. All other seats get a new process each round.
inline constexpr int kVeterans = 2;
inline constexpr int kMaxSeats = 8;

/// A SIGKILL, which comes after so many changes of phase or, to land on any instruction, so many microseconds.
struct Kill {
  int seat;
  bool timed;
  int after;
};

enum class Recovery : std::uint8_t { kShrink, kShrinkToList, kRebuild };

/// The life of one exchange: its calls, perhaps deaths among further calls, and how the next exchange comes about.
struct Stage {
  std::uint64_t seed = 0;
  Scale scale = Scale::kTiny;
  std::int64_t calls = 0;
  std::vector<Kill> kills{};
  bool masksTheDead = false;
  Recovery recovery = Recovery::kShrink;
};

/// The life of one set of processes. Seats are the ranks of its first exchange.
struct Round {
  std::uint64_t seed = 0;
  Wire wire = Wire::kOneNode;
  Cluster cluster{};
  std::array<int, kVeterans> veteranSeats{};
  int threads = 1;
  int napOneIn = 0;  ///< How rarely a rank naps as it changes phase; 0 for never.
  std::vector<Stage> stages{};
};

/// The stages have exactly that many calls and kills in all.
[[nodiscard]] std::vector<Round> drawRounds(std::uint64_t seed, std::int64_t calls, int kills);

[[nodiscard]] std::string describe(const Round& round);

}  // namespace crossdock::test::soak
