#pragma once

#include <sys/types.h>

#include <atomic>
#include <cstddef>
#include <mutex>
#include <string>
#include <string_view>
#include <vector>

namespace crossdock::test {

/// Memory that a test's parent and ranks share: per rank, its state and an append-only list of notes.
class Board {
 public:
  struct State {
    std::atomic<pid_t> pid;
    std::atomic<bool> doomed;    ///< Its death by SIGKILL is part of the test.
    std::atomic<bool> finished;  ///< It reached the end of the body, or chose to exit.
    std::atomic<bool> frozen;    ///< It chose to stop, and nobody has resumed it.
    std::atomic<bool> stopped;   ///< The parent sees all its threads stopped.
    std::atomic<bool> ended;
    std::atomic<double> faultTime;
  };

  explicit Board(int ranks);
  Board(const Board&) = delete;
  Board& operator=(const Board&) = delete;
  ~Board();

  /// Starts afresh, while no rank uses it.
  void clear();

  [[nodiscard]] State& state(int rank) const;
  /// Only `rank`'s own process may append to its notes.
  void append(int rank, std::string_view key, std::string_view value);
  [[nodiscard]] std::vector<std::string> find(int rank, std::string_view key) const;

 private:
  struct Page;

  Page* pages_;
  std::size_t bytes_;
  std::mutex appending_;
};

}  // namespace crossdock::test
