#pragma once

#include <atomic>

namespace crossdock::base {

/// Orders all earlier loads and stores before all later ones.
inline void fullFence() {
#ifdef __SANITIZE_THREAD__
  __sync_synchronize();  // GCC refuses the standard fence under ThreadSanitizer.
#else
  std::atomic_thread_fence(std::memory_order_seq_cst);
#endif
}

/// Tells the CPU that this thread is spinning.
inline void relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

}  // namespace crossdock::base
