#pragma once

#include <cstdint>

namespace crossdock::test {

/// A sanitizer has its own allocator and mappings, and its own leak check.
#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
inline constexpr bool kSanitized = true;
#else
inline constexpr bool kSanitized = false;
#endif

/// What this process holds, according to the kernel and the allocator. Under a sanitizer the last three are 0.
struct Footprint {
  std::int64_t descriptors = 0;
  std::int64_t threads = 0;
  std::int64_t sharedMappings = 0;  ///< Such as heaps and mailboxes.
  std::int64_t mappings = 0;
  std::int64_t allocatedBytes = 0;
  std::int64_t residentBytes = 0;  ///< Private pages, once the allocator has returned its idle ones.

  [[nodiscard]] static Footprint measure();
};

}  // namespace crossdock::test
