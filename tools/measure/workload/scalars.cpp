#include "measure/workload/scalars.hpp"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <limits>

namespace crossdock::tools {
namespace {

std::uint32_t bitsOf(float value) { return std::bit_cast<std::uint32_t>(value); }
float floatOf(std::uint32_t bits) { return std::bit_cast<float>(bits); }

/// Drops the lowest `count` bits, rounding to nearest even.
std::uint32_t shortened(std::uint32_t bits, int count) {
  return (bits + (1U << (count - 1)) - 1 + (bits >> count & 1)) >> count;
}

struct Fp32 {
  using Code = float;
  static Code encode(float value) { return value; }
  static float decode(Code code) { return code; }
};

struct Bf16 {
  using Code = std::uint16_t;
  static Code encode(float value) { return std::isnan(value) ? 0x7fc0 : shortened(bitsOf(value), 16); }
  static float decode(Code code) { return floatOf(std::uint32_t{code} << 16); }
};

/// A format with fewer exponent bits than FP32. Magnitudes above `Highest` are NaN; `Highest` is infinity if
/// `Infinite`.
template <typename Storage, int Mantissa, int Bias, std::uint32_t Highest, bool Infinite>
struct Narrow {
  using Code = Storage;
  static constexpr int kSignShift = 8 * sizeof(Code) - 1;
  static constexpr int kDropped = 23 - Mantissa;
  static constexpr std::uint32_t kRebias = (127 - Bias) << 23;
  static constexpr float kStep = 1.0F / (1 << (Bias - 1 + Mantissa));  ///< Between subnormals.

  static Code encode(float value) {
    if (std::isnan(value)) return Highest + 1;
    const float size = std::fabs(value);
    // Adding 2^23 leaves a whole number, rounded to nearest even, in the low bits.
    const std::uint32_t magnitude = size < kStep * (1 << Mantissa)
                                        ? bitsOf(size / kStep + 0x1p23F) - bitsOf(0x1p23F)
                                        : std::min(shortened(bitsOf(size) - kRebias, kDropped), Highest);
    return bitsOf(value) >> 31 << kSignShift | magnitude;
  }

  static float decode(Code code) {
    const std::uint32_t magnitude = code & ((1U << kSignShift) - 1);
    float size = magnitude < 1U << Mantissa ? kStep * magnitude : floatOf((magnitude << kDropped) + kRebias);
    if (Infinite && magnitude == Highest) size = std::numeric_limits<float>::infinity();
    if (magnitude > Highest) size = std::numeric_limits<float>::quiet_NaN();
    return floatOf(bitsOf(size) | std::uint32_t{code} >> kSignShift << 31);
  }
};

template <typename Visitor>
void withFormat(DType dtype, Visitor visit) {
  switch (dtype) {
    case DType::kBF16:
      return visit(Bf16{});
    case DType::kFP16:
      return visit(Narrow<std::uint16_t, 10, 15, 0x7c00, true>{});
    case DType::kFP8E4M3:
      return visit(Narrow<std::uint8_t, 3, 7, 0x7e, false>{});
    default:
      return visit(Fp32{});
  }
}

}  // namespace

void decodeRow(DType dtype, const std::byte* row, std::span<float> values) {
  withFormat(dtype, [row, values]<typename Format>(Format) {
    for (std::size_t i = 0; i < values.size(); ++i) {
      typename Format::Code code;
      std::memcpy(&code, row + i * sizeof code, sizeof code);
      values[i] = Format::decode(code);
    }
  });
}

void encodeRow(DType dtype, std::span<const float> values, std::byte* row) {
  withFormat(dtype, [row, values]<typename Format>(Format) {
    for (std::size_t i = 0; i < values.size(); ++i) {
      const auto code = Format::encode(values[i]);
      std::memcpy(row + i * sizeof code, &code, sizeof code);
    }
  });
}

void roundRow(DType dtype, std::span<float> values) {
  withFormat(dtype, [values]<typename Format>(Format) {
    for (float& value : values) value = Format::decode(Format::encode(value));
  });
}

}  // namespace crossdock::tools
