#include "measure/launch/shared_board.hpp"

#include <fmt/core.h>
#include <sys/mman.h>

#include <algorithm>
#include <cerrno>
#include <chrono>
#include <cstring>
#include <thread>
#include <vector>

#include "common/text.hpp"
#include "crossdock/error.hpp"

namespace crossdock::tools {

SharedBoard::SharedBoard(int ranks, double timeoutSeconds) : ranks_(ranks), timeoutSeconds_(timeoutSeconds) {
  void* memory = mmap(nullptr, sizeof(Seat) * ranks, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  if (memory == MAP_FAILED) {
    throw Error(ErrorCode::kSystem, fmt::format("cannot map memory for {} ranks: {}", ranks, std::strerror(errno)));
  }
  seats_ = static_cast<Seat*>(memory);
}

SharedBoard::~SharedBoard() { munmap(seats_, sizeof(Seat) * ranks_); }

Group SharedBoard::groupOf(int rank) {
  return {rank, ranks_, [this, rank](const void* mine, std::size_t bytes, void* all) {
            allGather(rank, static_cast<const std::byte*>(mine), bytes, static_cast<std::byte*>(all));
          }};
}

void SharedBoard::allGather(int rank, const std::byte* mine, std::size_t bytes, std::byte* all) {
  for (std::size_t done = 0; done < bytes; done += kChunk) {
    const std::size_t length = std::min(kChunk, bytes - done);
    const std::uint64_t step = seats_[rank].steps + 1;
    std::memcpy(seats_[rank].chunks[step % 2], mine + done, length);
    seats_[rank].steps = step;
    awaitStep(rank, step);
    for (int peer = 0; peer < ranks_; ++peer) {
      std::memcpy(all + peer * bytes + done, seats_[peer].chunks[step % 2], length);
    }
  }
}

void SharedBoard::awaitStep(int rank, std::uint64_t step) const {
  using namespace std::chrono_literals;
  const auto deadline = std::chrono::steady_clock::now() + timeoutSeconds_ * 1s;
  // Nothing that is timed waits here, so napping is quick enough, and it leaves the cores to ranks with work.
  for (auto nap = 50us;; nap = std::min<std::chrono::microseconds>(2 * nap, 5ms)) {
    std::vector<int> late;
    std::vector<int> gone;
    for (int peer = 0; peer < ranks_; ++peer) {
      const bool hadGone = seats_[peer].gone;  // Read first: a rank may post its last step and then exit.
      if (seats_[peer].steps < step) (hadGone ? gone : late).push_back(peer);
    }
    if (!gone.empty()) {
      throw Error(ErrorCode::kRankGone, formatRanks(gone) + " exited before an all-gather", gone, rank);
    }
    if (late.empty()) return;
    if (std::chrono::steady_clock::now() > deadline) {
      throw Error(ErrorCode::kTimeout,
                  fmt::format("{} did not reach an all-gather within {} s, though still alive; raise --timeout if the "
                              "machine is merely slow",
                              formatRanks(late), timeoutSeconds_),
                  late, rank);
    }
    std::this_thread::sleep_for(nap);
  }
}

}  // namespace crossdock::tools
