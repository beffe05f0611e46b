#pragma once

// One thread plays all of a process's GPUs. Of the tasks whose predecessors are done it runs any, so nothing is in
// order unless streams and events say so.

#include <chrono>
#include <cstdint>
#include <functional>
#include <memory>
#include <vector>

namespace stand_in {

using Clock = std::chrono::steady_clock;

/// A graph may run the same work many times.
struct Work {
  std::function<bool()> ready{};  ///< If set, polled under the mutex.
  std::function<void()> run{};    ///< If set, called without the mutex.
};

struct Task {
  Work work;
  int gpu = 0;
  int waitingFor = 0;
  std::vector<std::shared_ptr<Task>> successors{};
  Clock::time_point notBefore{};
  bool done = false;
  Clock::time_point doneAt{};
};
using TaskPtr = std::shared_ptr<Task>;

/// Null predecessors are skipped.
TaskPtr schedule(int gpu, Work work, const std::vector<TaskPtr>& predecessors);

/// These let go of the mutex while they wait.
void waitFor(const TaskPtr& task);
/// For the tasks scheduled so far, on one device or with -1 on all.
void waitForTasksOf(int gpu);

/// For the thread that runs the tasks.
[[nodiscard]] std::uint64_t nextSeed();

}  // namespace stand_in
