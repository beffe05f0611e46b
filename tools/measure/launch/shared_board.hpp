#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>

#include "crossdock/group.hpp"

namespace crossdock::tools {

/// Memory that forked ranks share, through which they all-gather. It has no name, so it cannot be left behind.
class SharedBoard {
 public:
  SharedBoard(int ranks, double timeoutSeconds);
  SharedBoard(const SharedBoard&) = delete;
  SharedBoard& operator=(const SharedBoard&) = delete;
  ~SharedBoard();

  /// For use in that rank's process, while the board lives.
  [[nodiscard]] Group groupOf(int rank);
  /// Makes every all-gather that waits for `rank` throw kRankGone.
  void markGone(int rank) { seats_[rank].gone = true; }

 private:
  static constexpr std::size_t kChunk = 16 << 10;

  /// A rank posts step s in `chunks[s % 2]` and then sets `steps`. It can post step s + 2 only after every rank has
  /// posted step s + 1, and so has finished reading step s.
  struct Seat {
    std::atomic<std::uint64_t> steps;
    std::atomic<bool> gone;
    std::byte chunks[2][kChunk];
  };

  void allGather(int rank, const std::byte* mine, std::size_t bytes, std::byte* all);
  void awaitStep(int rank, std::uint64_t step) const;

  int ranks_;
  double timeoutSeconds_;
  Seat* seats_;
};

}  // namespace crossdock::tools
