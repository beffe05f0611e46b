#pragma once

#include <atomic>
#include <condition_variable>
#include <deque>
#include <functional>
#include <memory>
#include <mutex>
#include <set>
#include <thread>

#include "exchange/runner.hpp"
#include "exchange/setup.hpp"

namespace crossdock::exchange {

/// A submitted call. Its working state, and its hold on its inputs, end when it is done.
class Call {
 public:
  explicit Call(std::unique_ptr<Operation> operation) : operation_(std::move(operation)) {}
  explicit Call(std::unique_ptr<StreamCall> onStream) : onStream_(std::move(onStream)) {}

  /// Null on the CPU. Otherwise it stands for the rest of this class.
  [[nodiscard]] StreamCall* onStream() const { return onStream_.get(); }
  [[nodiscard]] bool done() const { return done_.load(std::memory_order_acquire); }
  /// Only once done. Throws the call's error.
  [[nodiscard]] Outcome& outcome() {
    if (const Error* error = std::get_if<Error>(&outcome_)) throw Error(*error);
    return outcome_;
  }

 private:
  friend class Engine;

  std::unique_ptr<StreamCall> onStream_;
  std::unique_ptr<Operation> operation_;
  std::vector<int> toMask_;  // Before it begins.
  Outcome outcome_;
  std::atomic<bool> done_{false};
};

/// The queue of one rank's calls, and who drives it: a progress thread does, unless a caller is waiting, which then
/// takes over and saves both threads a wake-up. Thread-safe.
class Engine {
 public:
  /// Collective: ends with a greeting between every two ranks.
  explicit Engine(Site site);
  Engine(const Engine&) = delete;
  Engine& operator=(const Engine&) = delete;
  ~Engine() { close(); }

  [[nodiscard]] std::shared_ptr<Call> submit(std::unique_ptr<Operation> operation);
  void wait(const Call& call);
  /// Submits and waits, without waking the progress thread.
  Outcome run(std::unique_ptr<Operation> operation);

  /// Fails the unfinished calls and all later ones with `cause`, without waiting.
  void interrupt(const Error& cause);
  /// Fails the unfinished calls with `cause`, if there are any, and then lends the runner to `task`.
  void seize(const Error& cause, const std::function<void(Runner&)>& task);
  /// Fails the unfinished calls, and frees all but the leases. Afterwards only wait() may be called.
  void close();

  [[nodiscard]] bool forked() const { return birthplace_.forked(); }
  [[nodiscard]] int rank() const { return rank_; }
  [[nodiscard]] Device tensorsDevice() const { return settings_.device; }
  /// Null on the CPU. On a GPU, all calls go through it.
  [[nodiscard]] DeviceQueue* device() const { return device_.get(); }
  /// For what never changes in it.
  [[nodiscard]] const Context& context() const { return runner_->context(); }
  [[nodiscard]] bool isCrowded() const { return runner_->isCrowded(); }
  [[nodiscard]] const plan::Topology& topology() const { return runner_->context().topology; }
  [[nodiscard]] int threads() const { return runner_->context().workers.threads(); }
  [[nodiscard]] node::Heap& heap() const { return runner_->context().heap(); }
  [[nodiscard]] const void* identity() const { return runner_->context().identity.get(); }
  [[nodiscard]] const Transport& transport() const { return transport_; }
  [[nodiscard]] Statistics statistics() const;
  [[nodiscard]] Tracer& tracer() const { return runner_->context().tracer; }

  /// Takes effect with the next call that is submitted.
  void mask(const std::vector<int>& ranks);
  [[nodiscard]] std::vector<int> maskedRanks() const;

  /// With the current placement and timeout.
  [[nodiscard]] Settings settings() const;
  [[nodiscard]] Placement placement() const;
  void setPlacement(const Placement& placement);
  [[nodiscard]] double timeoutSeconds() const { return timeoutSeconds_; }
  void setTimeout(double seconds) { timeoutSeconds_ = seconds; }

 private:
  using Lock = std::unique_lock<std::mutex>;

  void enqueueLocked(const std::shared_ptr<Call>& call);
  void progress();
  /// Waits until this thread may drive, or until `done`, which returns false.
  template <typename Done>
  bool takeTurn(Lock& lock, const Done& done);
  void endTurn();
  /// Drives the first call until it is done, or until `yields`. The lock is released meanwhile.
  template <typename Yields>
  void drive(Lock& lock, const Yields& yields);
  void awaitLocked(Lock& lock, const Call& call);
  void pollInterrupt(base::Clock::time_point& polledAt);

  const base::Birthplace birthplace_;
  const int rank_;
  Settings settings_;  // The placement is guarded by the mutex.
  std::atomic<double> timeoutSeconds_;
  Ledger ledger_;
  Transport transport_;
  std::unique_ptr<Runner> runner_;  // For the driver alone, apart from what never changes.

  mutable std::mutex mutex_;
  std::condition_variable work_;
  std::condition_variable turn_;
  std::deque<std::shared_ptr<Call>> queue_;
  std::vector<int> toMask_;
  std::set<int> maskedRanks_;
  bool driven_ = false;
  bool closing_ = false;
  std::atomic<int> waiters_{0};  // Callers that want to drive. Changed under the mutex.
  std::optional<Error> abortCause_;
  std::atomic<bool> aborting_{false};  // Set once, after `abortCause_`.
  std::unique_ptr<DeviceQueue> device_;
  bool proxied_ = false;  // Set once the greeting is over.
  std::thread progressThread_;
};

}  // namespace crossdock::exchange
