#pragma once

#include <sys/types.h>

#include <functional>
#include <map>
#include <memory>
#include <vector>

#include "soak/player.hpp"
#include "support/board.hpp"

namespace crossdock::test::soak {

/// One figure of a Footprint, and how far it may have grown in a veteran that has no exchange.
struct Resource {
  const char* name;
  std::int64_t Footprint::*figure;
  std::int64_t allowance;
};

/// The allowances are for what does not grow with use: the C library's arenas and spare stacks, and libfabric's
/// tables. Only allocated bytes get a little more with each exchange, since libfabric 1.17 does leak those.
inline constexpr std::array<Resource, 6> kResources{{{"descriptors", &Footprint::descriptors, 0},
                                                     {"threads", &Footprint::threads, 0},
                                                     {"shared mappings", &Footprint::sharedMappings, 0},
                                                     {"mappings", &Footprint::mappings, 64},
                                                     {"allocated bytes", &Footprint::allocatedBytes, kMiB / 2},
                                                     {"resident bytes", &Footprint::residentBytes, 16 * kMiB}}};
inline constexpr std::int64_t kLibfabricBytesPerExchange = 4096;

/// Starts, watches and ends the processes of a soak.
class Crew {
 public:
  Crew(const std::vector<Round>& rounds, const Rules& rules);
  Crew(const Crew&) = delete;
  Crew& operator=(const Crew&) = delete;
  ~Crew();

  /// Plays a round. False means that the scoreboard has a failure.
  [[nodiscard]] bool play(std::size_t index);
  [[nodiscard]] const Scoreboard& score() const { return *score_; }

 private:
  [[nodiscard]] pid_t start(const std::function<void()>& body);
  [[noreturn]] void serveAsVeteran(int veteran);
  void reap();
  [[nodiscard]] bool roundIsOver() const;
  [[nodiscard]] std::string describeHang() const;

  const std::vector<Round>& rounds_;
  const Rules rules_;
  Board board_{kMaxSeats};
  std::shared_ptr<Scoreboard> score_;
  std::array<pid_t, kVeterans> veterans_{};
  std::map<pid_t, int> seatOf_;  ///< Every process that has not been reaped.
};

}  // namespace crossdock::test::soak
