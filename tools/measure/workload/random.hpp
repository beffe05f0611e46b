#pragma once

// Generators and functions that give the same bits on every platform, which those of <random> and <cmath> do not.

#include <cstdint>
#include <span>

namespace crossdock::tools {

/// What a generator is for. Different purposes draw independent numbers from one seed.
enum class Stream : std::uint8_t { kNormalTable, kRows, kRouting, kBias };

/// SplitMix64. It starts at once from any (seed, stream, index), so any rank can redo any token.
class Random {
 public:
  Random(std::uint64_t seed, Stream stream, std::uint64_t index = 0) : state_(seed) {
    state_ = next() + static_cast<std::uint64_t>(stream);
    state_ = next() + index;
    state_ = next();
  }

  std::uint64_t next() {
    std::uint64_t bits = state_ += 0x9e3779b97f4a7c15;
    bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9;
    bits = (bits ^ bits >> 27) * 0x94d049bb133111eb;
    return bits ^ bits >> 31;
  }
  /// In [0, bound).
  std::uint32_t below(std::uint32_t bound) { return static_cast<std::uint32_t>((next() >> 32) * bound >> 32); }
  /// In [0, 1).
  double uniform() { return static_cast<double>(next() >> 11) * 0x1p-53; }

 private:
  std::uint64_t state_;
};

/// 65536 draws from N(0, 1). Indexing it with random bits is far quicker than drawing anew.
[[nodiscard]] std::span<const float> normalTable();

/// Good to about 1e-13. `x` is within [-700, 700] for the first, and positive for the second.
[[nodiscard]] double portableExp(double x);
[[nodiscard]] double portableLog(double x);

}  // namespace crossdock::tools
