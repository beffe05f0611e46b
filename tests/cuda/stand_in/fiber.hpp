#pragma once

#include <cstddef>

#ifndef __x86_64__
#include <ucontext.h>
#endif

namespace stand_in {

/// A stack that can be left and come back to. Fibers last as long as the process.
class Fiber {
 public:
  /// The calling thread's own stack.
  Fiber();
  /// Runs `main`, which calls begin() first and never returns.
  explicit Fiber(void (*main)());
  Fiber(const Fiber&) = delete;
  Fiber& operator=(const Fiber&) = delete;

  static void begin();
  /// Called on this fiber. Returns when another switches back.
  void switchTo(Fiber& next);

 private:
  void* stack_ = nullptr;
  std::size_t stackBytes_ = 0;
  [[maybe_unused]] void* sanitizerState_ = nullptr;
#ifdef __x86_64__
  void* top_ = nullptr;
#else
  ucontext_t context_{};
#endif
};

}  // namespace stand_in
