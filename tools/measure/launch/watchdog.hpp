#pragma once

#include <chrono>
#include <functional>
#include <future>
#include <thread>
#include <utility>

namespace crossdock::tools {

/// Calls `onExpiry` on another thread if it still exists at `deadline`, whatever its owner is stuck in.
class Watchdog {
 public:
  Watchdog(std::chrono::steady_clock::time_point deadline, std::function<void()> onExpiry)
      : thread_([deadline, act = std::move(onExpiry), dismissed = dismiss_.get_future()] {
          if (dismissed.wait_until(deadline) == std::future_status::timeout) act();
        }) {}
  Watchdog(const Watchdog&) = delete;
  Watchdog& operator=(const Watchdog&) = delete;
  ~Watchdog() {
    dismiss_.set_value();
    thread_.join();
  }

 private:
  std::promise<void> dismiss_;
  std::thread thread_;
};

}  // namespace crossdock::tools
