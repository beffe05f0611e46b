#pragma once

#include <array>
#include <cstddef>

#include "base/clock.hpp"
#include "device/rows.hpp"

namespace crossdock::device {

/// Chooses the kind of store for memory that other ranks also use, by timing the batches themselves.
///
/// Between cores that share a cache, cached stores are twice as fast as streaming ones. Between core complexes or
/// sockets each must first take its line from the other cache, and they are three times slower. A hypervisor may move a
/// rank from one case to the other at any time. The choice never changes a bit.
class StoreTuner {
 public:
  /// Smaller batches are always cached.
  static constexpr std::size_t kLeastBytes = std::size_t{32} << 10;

  /// For a batch that writes `bytes`.
  [[nodiscard]] Store choose(std::size_t bytes);
  void record(std::size_t bytes, Store store, base::Clock::duration spent);

 private:
  /// Batches around a power of two in size.
  struct Class {
    /// Per kind of store, the last two costs per byte; 0 until measured. Noise only adds, so the lesser counts.
    std::array<std::array<double, 2>, 2> costs{};
    unsigned batches = 0;
  };
  std::array<Class, 65> classes_{};
};

/// One batch's choice of store, and its clock.
class TunedBatch {
 public:
  TunedBatch(StoreTuner& tuner, std::size_t bytes) : tuner_(tuner), bytes_(bytes), store_(tuner.choose(bytes)) {}

  [[nodiscard]] Store store() const { return store_; }
  /// Runs some of the batch's stores.
  template <typename Write>
  void time(const Write& write) {
    if (bytes_ < StoreTuner::kLeastBytes) return write();
    const auto start = base::Clock::now();
    write();
    spent_ += base::Clock::now() - start;
  }
  void finish() { tuner_.record(bytes_, store_, spent_); }

 private:
  StoreTuner& tuner_;
  std::size_t bytes_;
  Store store_;
  base::Clock::duration spent_{};
};

}  // namespace crossdock::device
