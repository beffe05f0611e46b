#include "exchange/engine.hpp"

#include <fmt/core.h>

namespace crossdock::exchange {

Engine::Engine(Site site)
    : rank_(site.rank),
      settings_(std::move(site.settings)),
      timeoutSeconds_(settings_.setUpSeconds()),
      transport_(std::move(site.transport)) {
  ledger_.update([&](Statistics& totals) { totals.waitSeconds.resize(site.topology.ranks()); });
  runner_ = std::make_unique<Runner>(
      std::make_unique<Context>(rank_, std::move(site.topology), std::move(site.mesh), site.threads, ledger_),
      timeoutSeconds_, site.crowded);
  tracer().writeTo(std::move(site.trace));

  if (site.device) {
    device_ = site.device->open(*this);
    runner_->watch().carry(*device_);
  }

  // Providers connect on first use, and only a connected pair notices a death.
  run(std::make_unique<Operation>(CallKind::kBarrier));
  timeoutSeconds_ = settings_.timeoutSeconds;
  ledger_.update([&](Statistics& totals) {
    totals.waitSeconds.assign(topology().ranks(), 0);
    totals.expertLoads.resize(settings_.placement.experts());
  });
  if (rank_ == 0 && topology().nodes() > 1) {
    settings_.log(fmt::format("crossdock: {} ranks on {} nodes, over provider {} ({})", topology().ranks(),
                              topology().nodes(), transport_.provider, transport_.library));
  }
  proxied_ = device_ != nullptr;
  progressThread_ = base::startThread("crossdock", [this] { progress(); });
}

std::shared_ptr<Call> Engine::submit(std::unique_ptr<Operation> operation) {
  auto call = std::make_shared<Call>(std::move(operation));
  {
    const Lock lock(mutex_);
    enqueueLocked(call);
  }
  work_.notify_one();
  return call;
}

void Engine::wait(const Call& call) {
  if (call.done()) return;
  Lock lock(mutex_);
  awaitLocked(lock, call);
}

Outcome Engine::run(std::unique_ptr<Operation> operation) {
  const auto call = std::make_shared<Call>(std::move(operation));
  Lock lock(mutex_);
  enqueueLocked(call);
  awaitLocked(lock, *call);
  return std::move(call->outcome());
}

void Engine::enqueueLocked(const std::shared_ptr<Call>& call) {
  queue_.push_back(call);
  call->toMask_.swap(toMask_);
}

void Engine::awaitLocked(Lock& lock, const Call& call) {
  if (!takeTurn(lock, [&] { return call.done(); })) return;
  base::Clock::time_point polledAt = settings_.interrupted ? base::Clock::now() : base::Clock::time_point();
  while (!call.done()) {
    drive(lock, [&] {
      pollInterrupt(polledAt);
      return false;
    });
  }
  endTurn();
}

template <typename Done>
bool Engine::takeTurn(Lock& lock, const Done& done) {
  if (driven_) {
    ++waiters_;
    runner_->context().mesh->wake();
    for (auto polledAt = base::Clock::now(); driven_ && !done();) {
      turn_.wait_for(lock, Runner::kTick);
      lock.unlock();
      pollInterrupt(polledAt);
      lock.lock();
    }
    --waiters_;
  }
  if (!done()) return driven_ = true;
  if (!driven_) endTurn();  // The turn may have been meant for this thread, which no longer wants it.
  return false;
}

void Engine::endTurn() {
  driven_ = false;
  if (waiters_ > 0) {
    turn_.notify_all();
  } else if (!queue_.empty()) {
    work_.notify_one();
  }
}

template <typename Yields>
void Engine::drive(Lock& lock, const Yields& yields) {
  std::shared_ptr<Call> call = queue_.front();
  lock.unlock();
  if (!call->toMask_.empty()) runner_->maskBeforeNextCall(std::exchange(call->toMask_, {}));
  std::optional<Outcome> outcome;
  do {
    outcome = aborting_ ? runner_->abort(*call->operation_, abortCause_.value()) : runner_->resume(*call->operation_);
  } while (!outcome && !yields());
  if (!outcome) return lock.lock();
  call->outcome_ = *std::move(outcome);
  call->operation_.reset();
  lock.lock();
  queue_.pop_front();
  const std::vector<int>& masked = runner_->context().maskedRanks;
  maskedRanks_.insert(masked.begin(), masked.end());
  call->done_.store(true, std::memory_order_release);
  if (waiters_ > 0) turn_.notify_all();
  if (call.use_count() > 1) return;
  // Nobody wants the result, and freeing it may run the caller's own code.
  lock.unlock();
  call.reset();
  lock.lock();
}

void Engine::pollInterrupt(base::Clock::time_point& polledAt) {
  // On a GPU the thread that waits here is the proxy, and the caller's own waits ask instead.
  if (!settings_.interrupted || proxied_ || base::Clock::now() - polledAt < Runner::kTick) return;
  polledAt = base::Clock::now();
  if (isInterrupted(settings_.interrupted)) interrupt(Error(ErrorCode::kInterrupted, "it was interrupted"));
}

void Engine::interrupt(const Error& cause) {
  const Lock lock(mutex_);
  if (abortCause_) return;
  abortCause_ = cause;
  aborting_ = true;
}

void Engine::progress() {
  Lock lock(mutex_);
  while (!closing_) {
    const auto isFree = [this] { return !driven_ && waiters_ == 0; };
    work_.wait_for(lock, Runner::kTick, [&] { return closing_ || (isFree() && !queue_.empty()); });
    if (closing_ || !isFree()) continue;
    driven_ = true;
    if (queue_.empty()) {
      lock.unlock();
      runner_->tick();
      lock.lock();
    }
    while (!queue_.empty() && waiters_ == 0) drive(lock, [this] { return waiters_ > 0; });
    endTurn();
  }
}

void Engine::seize(const Error& cause, const std::function<void(Runner&)>& task) {
  Lock lock(mutex_);
  if (!queue_.empty() && !abortCause_) {
    abortCause_ = cause;
    aborting_ = true;
  }
  takeTurn(lock, [] { return false; });
  while (!queue_.empty()) drive(lock, [] { return false; });
  lock.unlock();
  std::exception_ptr failure;
  try {
    task(*runner_);
  } catch (...) {
    failure = std::current_exception();
  }
  lock.lock();
  endTurn();
  if (failure) std::rethrow_exception(failure);
}

void Engine::close() {
  {
    const Lock lock(mutex_);
    if (std::exchange(closing_, true)) return;
  }
  // The caller has these calls' results, and on the CPU would have waited for them.
  if (device_) device_->awaitClaimedCalls();
  work_.notify_one();
  seize(Error(ErrorCode::kRankGone, fmt::format("rank {} is gone: it closed its exchange", rank_)),
        [](Runner& runner) { runner.close(); });
  progressThread_.join();
  if (device_) device_->close();
  heap().retire();
  runner_.reset();
}

Statistics Engine::statistics() const {
  Statistics totals = ledger_.read();
  totals.liveRoutes = runner_->context().identity.use_count() - 1;
  totals.heap = device_ ? device_->usage() : heap().usage();
  totals.profile = tracer().profile();
  context().standings.nameSlowest(maskedRanks(), totals);
  return totals;
}

void Engine::mask(const std::vector<int>& ranks) {
  const Lock lock(mutex_);
  for (const int rank : ranks) {
    if (maskedRanks_.insert(rank).second) toMask_.push_back(rank);
  }
}

std::vector<int> Engine::maskedRanks() const {
  const Lock lock(mutex_);
  return {maskedRanks_.begin(), maskedRanks_.end()};
}

Settings Engine::settings() const {
  const Lock lock(mutex_);
  Settings current = settings_;
  current.timeoutSeconds = timeoutSeconds_;
  return current;
}

Placement Engine::placement() const {
  const Lock lock(mutex_);
  return settings_.placement;
}

void Engine::setPlacement(const Placement& placement) {
  const Lock lock(mutex_);
  settings_.placement = placement;
}

}  // namespace crossdock::exchange
