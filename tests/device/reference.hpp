#pragma once

// Number formats by their definitions, sharing no trick with the kernels, and the inputs that trouble kernels most.

#include <cstddef>
#include <cstdint>
#include <functional>
#include <random>
#include <vector>

#include "crossdock/tensor.hpp"

namespace crossdock::reference {

inline constexpr DType kSummable[] = {DType::kBF16, DType::kFP16, DType::kFP32};

[[nodiscard]] float decode(DType dtype, std::uint32_t code);
/// Nearest even, with canonical NaNs. FP8 saturates, and turns infinities into NaN.
[[nodiscard]] std::uint32_t encode(DType dtype, float value);

[[nodiscard]] std::uint32_t codeAt(const Tensor& tensor, std::int64_t row, std::int64_t col);
[[nodiscard]] float valueAt(const Tensor& tensor, std::int64_t row, std::int64_t col);
void setCode(const Tensor& tensor, std::int64_t row, std::int64_t col, std::uint32_t code);

/// The codes of all elements, row by row.
[[nodiscard]] std::vector<std::uint32_t> codesOf(const Tensor& tensor);

enum class Values : std::uint8_t {
  kOrdinary,   ///< Similar magnitudes, so that sums round and often tie.
  kTiny,       ///< Subnormals, zeros of both signs, and the smallest normals.
  kSprinkled,  ///< Ordinary, with a rare NaN, infinity or largest number.
  kAnyBits,
};
inline constexpr Values kAllValues[] = {Values::kOrdinary, Values::kTiny, Values::kSprinkled, Values::kAnyBits};

/// A tensor that starts `offset` bytes past a cache line and ends where its allocation does, for ASan to guard.
[[nodiscard]] Tensor randomTensor(std::mt19937& random, Values values, DType dtype, std::int64_t rows,
                                  std::int64_t cols, std::size_t offset = 0, std::int64_t colStride = 1);

/// Output memory between bytes that must not change.
class Guarded {
 public:
  Guarded(std::size_t bytes, std::size_t offset);
  [[nodiscard]] std::byte* data() const { return memory_.row(0) + begin_; }
  [[nodiscard]] bool intact() const;

 private:
  Tensor memory_;
  std::size_t begin_;
  std::size_t end_;
};

/// While this lives, the thread flushes subnormals to zero and rounds upwards.
class SloppyMode {
 public:
  SloppyMode();
  ~SloppyMode();
  SloppyMode(const SloppyMode&) = delete;
  SloppyMode& operator=(const SloppyMode&) = delete;

  /// Judged by what arithmetic does.
  [[nodiscard]] static bool active();
};

/// Runs `body` with the kernels of each instruction set that was compiled and that this machine has.
void onEveryTarget(const std::function<void()>& body);

}  // namespace crossdock::reference
