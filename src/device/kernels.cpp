#include "crossdock/kernels.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <bit>
#include <cstring>
#include <limits>
#include <string>
#include <vector>

#include "crossdock/error.hpp"
#include "device/rows.hpp"
#include "device/transforms.hpp"

namespace crossdock {
namespace {

// ---- Checks

[[noreturn]] void refuse(const std::string& message) { throw Error(ErrorCode::kInvalidArgument, message); }

std::string describe(const Tensor& tensor) {
  return fmt::format("{} [{}, {}]", nameOf(tensor.dtype), tensor.rows, tensor.cols);
}

bool isEmpty(const Tensor& tensor) { return tensor.rows == 0 || tensor.cols == 0; }

/// From the first element to the end of the last, or the largest size_t if that does not fit.
std::size_t extentOf(const Tensor& tensor) {
  if (isEmpty(tensor)) return 0;
  std::int64_t down = 0;
  std::int64_t across = 0;
  std::int64_t bytes = 0;
  if (__builtin_mul_overflow(tensor.rows - 1, tensor.rowStride, &down) ||
      __builtin_mul_overflow(tensor.cols - 1, tensor.colStride, &across) ||
      __builtin_add_overflow(down, across, &bytes) || __builtin_mul_overflow(bytes, sizeOf(tensor.dtype), &bytes)) {
    return std::numeric_limits<std::size_t>::max();
  }
  return static_cast<std::size_t>(bytes) + sizeOf(tensor.dtype);
}

void checkMemory(std::string_view name, const Tensor& tensor) {
  if (tensor.rows < 0 || tensor.cols < 0) {
    refuse(fmt::format("{} is {}; sizes must not be negative", name, describe(tensor)));
  }
  if (byteSize(tensor.dtype, tensor.rows, tensor.cols) == 0) return;
  if (tensor.data == nullptr) refuse(fmt::format("{} is {} but its data is null", name, describe(tensor)));
  if (tensor.rowStride < 0 || tensor.colStride < 0 || extentOf(tensor) > std::size_t{1} << 62) {
    refuse(fmt::format("{} has strides [{}, {}]; they must not be negative or reach past 2^62 bytes", name,
                       tensor.rowStride, tensor.colStride));
  }
}

void checkSummable(std::string_view name, DType dtype) {
  if (!isSummable(dtype)) refuse(fmt::format("{} is {}; use bf16, fp16 or fp32", name, nameOf(dtype)));
}

void checkRows(std::string_view name, const Tensor& tensor) {
  checkSummable(name, tensor.dtype);
  checkMemory(name, tensor);
}

void checkShape(std::string_view name, const Tensor& tensor, DType dtype, std::int64_t rows, std::int64_t cols) {
  if (tensor.dtype != dtype || tensor.rows != rows || tensor.cols != cols) {
    refuse(fmt::format("{} is {}; it must be {} [{}, {}]", name, describe(tensor), nameOf(dtype), rows, cols));
  }
  checkMemory(name, tensor);
}

bool mayOverlap(const Tensor& a, const Tensor& b) {
  const auto first = reinterpret_cast<std::uintptr_t>(a.data);
  const auto second = reinterpret_cast<std::uintptr_t>(b.data);
  return first < second + extentOf(b) && second < first + extentOf(a);
}

// ---- Elements

/// `tensor`, or a copy of it if the elements of a row are not adjacent.
Tensor withAdjacentColumns(const Tensor& tensor) {
  return tensor.colStride == 1 || tensor.cols <= 1 ? tensor : tensor.clone();
}

template <typename T>
T elementOf(const Tensor& tensor, std::int64_t row, std::int64_t col) {
  T value;
  std::memcpy(&value, tensor.row(row) + col * tensor.colStride * sizeof value, sizeof value);
  return value;
}

std::int64_t countBlocks(std::int64_t cols, std::int64_t blockCols) {
  return cols / blockCols + (cols % blockCols != 0 ? 1 : 0);
}

// ---- Scales

constexpr float kLargestFp8 = 448;
constexpr std::uint32_t kSmallestScaleBits = 0x00400000;  // 2^-127, a subnormal.

/// The smallest UE8M0 that is at least `scale`.
std::uint8_t ceilToUe8m0(float scale) {
  const auto bits = std::bit_cast<std::uint32_t>(scale);
  return bits <= kSmallestScaleBits ? 0 : static_cast<std::uint8_t>((bits + 0x7FFFFF) >> 23);
}

float fromUe8m0(std::uint8_t code) {
  if (code == 255) return std::numeric_limits<float>::quiet_NaN();
  return std::bit_cast<float>(code == 0 ? kSmallestScaleBits : std::uint32_t{code} << 23);
}

/// Stores the scale of a block, and returns what its values are multiplied by.
float chooseScale(float amax, ScaleFormat format, const Tensor& scales, std::int64_t row, std::int64_t block) {
  const float scale = amax * (1 / kLargestFp8);
  if (format == ScaleFormat::kFloat) {
    scales.row<float>(row)[block] = scale;
    return kLargestFp8 / amax;
  }
  const std::uint8_t code = ceilToUe8m0(scale);
  if (format == ScaleFormat::kUE8M0) {
    scales.row<std::uint8_t>(row)[block] = code;
  } else {
    scales.row<float>(row)[block] = fromUe8m0(code);
  }
  return fromUe8m0(254 - code);
}

Quantized quantize(const Tensor& x, std::int64_t blockCols, float smallestAmax, ScaleFormat format) {
  const std::int64_t blocks = countBlocks(x.cols, blockCols);
  Quantized result{
      .values = Tensor::empty(DType::kFP8E4M3, x.rows, x.cols),
      .scales = Tensor::empty(format == ScaleFormat::kUE8M0 ? DType::kUInt8 : DType::kFP32, x.rows, blocks),
      .blockCols = blockCols};
  if (isEmpty(x)) return result;

  const device::IeeeMode mode;
  const Tensor in = withAdjacentColumns(x);
  std::vector<float> maxima(blocks);
  std::vector<float> factors(blocks);
  for (std::int64_t r = 0; r < x.rows; ++r) {
    device::findBlockMaxima(x.dtype, in.row(r), x.cols, blockCols, maxima.data());
    for (std::int64_t b = 0; b < blocks; ++b) {
      factors[b] = chooseScale(std::max(maxima[b], smallestAmax), format, result.scales, r, b);
    }
    device::scaleBlocks(x.dtype, in.row(r), DType::kFP8E4M3, result.values.row(r), x.cols, blockCols, factors.data());
  }
  return result;
}

}  // namespace

Tensor convert(const Tensor& x, DType dtype) {
  checkRows("convert: x", x);
  checkSummable("convert: dtype", dtype);
  Tensor out = Tensor::empty(dtype, x.rows, x.cols);
  if (isEmpty(x)) return out;

  const device::IeeeMode mode;
  const Tensor in = withAdjacentColumns(x);
  const float one = 1;
  for (std::int64_t r = 0; r < x.rows; ++r) {
    device::scaleBlocks(x.dtype, in.row(r), dtype, out.row(r), x.cols, x.cols, &one);
  }
  return out;
}

Tensor scaleRows(const Tensor& x, const Tensor& factors) {
  checkRows("scaleRows: x", x);
  Tensor out = Tensor::empty(x.dtype, x.rows, x.cols);
  scaleRows(x, factors, out);
  return out;
}

void scaleRows(const Tensor& x, const Tensor& factors, const Tensor& out) {
  checkRows("scaleRows: x", x);
  checkShape("scaleRows: factors", factors, DType::kFP32, x.rows, 1);
  checkShape("scaleRows: out", out, x.dtype, x.rows, x.cols);
  if (isEmpty(x)) return;
  if ((out.cols > 1 && out.colStride != 1) || (out.rows > 1 && out.rowStride < out.cols)) {
    refuse(
        fmt::format("scaleRows: out has strides [{}, {}]; it needs a row stride of at least {} and a column stride "
                    "of 1",
                    out.rowStride, out.colStride, out.cols));
  }

  // Any overlap but element for element would overwrite input that has not been read.
  Tensor in = withAdjacentColumns(x);
  if (mayOverlap(in, out) && (in.data != out.data || in.rowStride != out.rowStride)) in = in.clone();
  const Tensor safeFactors = mayOverlap(factors, out) ? factors.clone() : factors;

  const device::IeeeMode mode;
  for (std::int64_t r = 0; r < x.rows; ++r) {
    const auto factor = elementOf<float>(safeFactors, r, 0);
    device::scaleBlocks(x.dtype, in.row(r), x.dtype, out.row(r), x.cols, x.cols, &factor);
  }
}

Tensor dotRows(const Tensor& a, const Tensor& b) {
  checkRows("dotRows: a", a);
  checkShape("dotRows: b", b, a.dtype, a.rows, a.cols);
  Tensor out = Tensor::empty(DType::kFP32, a.rows, 1);

  const device::IeeeMode mode;
  const Tensor left = withAdjacentColumns(a);
  const Tensor right = withAdjacentColumns(b);
  for (std::int64_t r = 0; r < a.rows; ++r) {
    *out.row<float>(r) = a.cols == 0 ? 0 : device::dotRow(a.dtype, left.row(r), right.row(r), a.cols);
  }
  return out;
}

Quantized quantizeFp8(const Tensor& x, ScaleFormat format) {
  checkRows("quantizeFp8: x", x);
  if (format > ScaleFormat::kUE8M0) {
    refuse(fmt::format("quantizeFp8: format is {}; use kFloat, kPowerOfTwo or kUE8M0", static_cast<int>(format)));
  }
  return quantize(x, 128, 1e-4F, format);
}

Quantized quantizeMxfp8(const Tensor& x) {
  checkRows("quantizeMxfp8: x", x);
  return quantize(x, 32, 0, ScaleFormat::kUE8M0);
}

Tensor dequantize(const Quantized& x, DType dtype) {
  const auto& [values, scales, blockCols] = x;
  checkSummable("dequantize: dtype", dtype);
  checkShape("dequantize: values", values, DType::kFP8E4M3, values.rows, values.cols);
  if (blockCols < 1) refuse(fmt::format("dequantize: blockCols is {}; it must be at least 1", blockCols));
  const std::int64_t blocks = countBlocks(values.cols, blockCols);
  const bool ue8m0 = scales.dtype == DType::kUInt8;
  checkShape("dequantize: scales", scales, ue8m0 ? DType::kUInt8 : DType::kFP32, values.rows, blocks);
  Tensor out = Tensor::empty(dtype, values.rows, values.cols);
  if (isEmpty(values)) return out;

  const device::IeeeMode mode;
  const Tensor in = withAdjacentColumns(values);
  std::vector<float> factors(blocks);
  for (std::int64_t r = 0; r < values.rows; ++r) {
    for (std::int64_t b = 0; b < blocks; ++b) {
      factors[b] = ue8m0 ? fromUe8m0(elementOf<std::uint8_t>(scales, r, b)) : elementOf<float>(scales, r, b);
    }
    device::scaleBlocks(DType::kFP8E4M3, in.row(r), dtype, out.row(r), values.cols, blockCols, factors.data());
  }
  return out;
}

}  // namespace crossdock
