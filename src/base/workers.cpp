#include "base/workers.hpp"

#include <pthread.h>

#include <algorithm>
#include <csignal>
#include <system_error>
#include <utility>

#include "base/descriptor.hpp"

namespace crossdock::base {

std::thread startThread(const char* name, std::function<void()> body) {
  sigset_t blocked;
  sigset_t before;
  sigfillset(&blocked);
  for (const int synchronous : {SIGSEGV, SIGBUS, SIGFPE, SIGILL, SIGABRT, SIGPROF}) sigdelset(&blocked, synchronous);
  pthread_sigmask(SIG_BLOCK, &blocked, &before);
  std::thread thread;
  int failure = 0;
  try {
    thread = std::thread(std::move(body));
    pthread_setname_np(thread.native_handle(), name);
  } catch (const std::system_error& error) {
    failure = error.code().value();
  }
  pthread_sigmask(SIG_SETMASK, &before, nullptr);
  if (failure != 0) {
    errno = failure;
    throwSystemError("starting a thread");
  }
  return thread;
}

Workers::~Workers() {
  {
    const std::lock_guard lock(mutex_);
    stopping_ = true;
  }
  posted_.notify_all();
  for (std::thread& thread : pool_) thread.join();
}

void Workers::spread(std::int64_t begin, std::int64_t end, const Task& task) {
  while (static_cast<int>(pool_.size()) + 1 < threads_) {
    pool_.push_back(
        startThread("crossdock-rows", [this, worker = static_cast<int>(pool_.size()) + 1] { serve(worker); }));
  }
  std::unique_lock lock(mutex_);
  next_ = begin;
  end_ = end;
  // Several shares a thread even out those that wake late.
  share_ = std::max<std::int64_t>(1, (end - begin) / (std::int64_t{8} * threads_));
  task_ = running_ = &task;
  ++generation_;
  lock.unlock();
  posted_.notify_all();
  takeShares(0);
  lock.lock();
  task_ = nullptr;
  finished_.wait(lock, [this] { return busy_ == 0; });
  if (failure_) std::rethrow_exception(std::exchange(failure_, nullptr));
}

void Workers::serve(int worker) {
  std::uint64_t served = 0;
  std::unique_lock lock(mutex_);
  while (true) {
    posted_.wait(lock, [&] { return stopping_ || (task_ != nullptr && generation_ != served); });
    if (stopping_) return;
    served = generation_;
    ++busy_;
    lock.unlock();
    takeShares(worker);
    lock.lock();
    if (--busy_ == 0) finished_.notify_one();
  }
}

void Workers::takeShares(int worker) {
  try {
    for (std::int64_t first = next_.fetch_add(share_); first < end_; first = next_.fetch_add(share_)) {
      (*running_)(worker, first, std::min(end_, first + share_));
    }
  } catch (...) {
    const std::lock_guard lock(mutex_);
    failure_ = std::current_exception();
  }
}

}  // namespace crossdock::base
