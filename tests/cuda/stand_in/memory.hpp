#pragma once

// What the GPUs can reach. Device addresses lie in ranges that the CPU may not touch; their bytes are at an alias.

#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <string>

namespace stand_in {

/// Fills fresh memory. It is a large negative number in every signed type.
inline constexpr std::uint8_t kGarbage = 0xCB;

struct Region {
  enum Kind : std::uint8_t { kPooled, kMapped, kPinned };

  Kind kind;
  std::size_t bytes;
  std::byte* alias;
  std::uint64_t gpus;  ///< A bit for each device that has access.
  std::shared_ptr<void> backing{};

  [[nodiscard]] bool isHost() const { return kind == kPinned; }
};

/// By address.
[[nodiscard]] const std::map<std::uint64_t, Region>& regions();
void putRegion(std::uint64_t address, const Region& region);
void eraseRegion(std::uint64_t address);
/// The region that holds `address`, or null.
[[nodiscard]] const Region* regionAt(std::uint64_t address);
[[nodiscard]] bool anyRegionIn(std::uint64_t address, std::size_t bytes);

inline constexpr int kAnyGpu = -1;
/// The alias of a range, or null unless `gpu` can reach all of it.
[[nodiscard]] std::byte* aliasOf(int gpu, std::uint64_t address, std::size_t bytes);
/// Likewise for a pointer, which may be just past a region's end. Call it without the mutex.
[[nodiscard]] std::byte* aliasForKernel(int gpu, std::uint64_t address);
[[nodiscard]] std::string whyUnreachable(int gpu, std::uint64_t address);

/// Fresh device addresses, which are never used again, so that a stale one is noticed.
[[nodiscard]] std::uint64_t takeAddresses(std::size_t bytes, std::size_t alignment);
[[nodiscard]] bool isDeviceAddress(std::uint64_t address);

/// Counts against a device's memory for as long as it lives.
class Charge {
 public:
  /// Refuses if the device is full.
  Charge(int gpu, std::size_t bytes);
  Charge(const Charge&) = delete;
  Charge& operator=(const Charge&) = delete;
  ~Charge();

 private:
  int gpu_;
  std::size_t bytes_;
};

[[nodiscard]] inline std::uint64_t addressOf(const void* pointer) { return reinterpret_cast<std::uintptr_t>(pointer); }
[[nodiscard]] inline std::byte* pointerOf(std::uint64_t address) {
  return reinterpret_cast<std::byte*>(address);  // NOLINT(performance-no-int-to-ptr): the driver deals in integers.
}

}  // namespace stand_in
