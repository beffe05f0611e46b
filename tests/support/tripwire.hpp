#pragma once

#include <functional>
#include <memory>
#include <mutex>
#include <string>
#include <utility>

#include "engine/hooks.hpp"
#include "support/ranks.hpp"

namespace crossdock::test {

/// Runs an action once, when an armed process next enters a phase. Make it before building an exchange.
class Tripwire {
 public:
  Tripwire() {
    engine::hooks().onPhase = [state = state_](protocol::CallKind kind, protocol::Phase phase) {
      const std::lock_guard lock(state->mutex);
      if (state->action && state->where == std::pair(kind, phase)) std::exchange(state->action, nullptr)();
    };
  }

  void arm(protocol::CallKind kind, protocol::Phase phase, std::function<void()> action) {
    const std::lock_guard lock(state_->mutex);
    state_->where = {kind, phase};
    state_->action = std::move(action);
  }

  /// Says whether the action was still waiting.
  bool disarm() {
    const std::lock_guard lock(state_->mutex);
    return std::exchange(state_->action, nullptr) != nullptr;
  }

  /// Collective. Holds `late` back until all others have been in their next call for `seconds`, however slow they are.
  void makeLate(Rank& rank, int late, protocol::CallKind kind, double seconds) {
    const std::string key = "entered " + std::to_string(++delays_);
    if (rank.rank() != late) return arm(kind, protocol::Phase::kHeaders, [&rank, key] { rank.post(key); });
    for (const int other : rank.cluster().allBut({late})) rank.await(other, key);
    sleepSeconds(seconds);
  }

 private:
  struct State {
    std::mutex mutex;
    std::pair<protocol::CallKind, protocol::Phase> where;
    std::function<void()> action;
  };

  std::shared_ptr<State> state_ = std::make_shared<State>();
  int delays_ = 0;
};

}  // namespace crossdock::test
