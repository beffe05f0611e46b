#include "crossdock/tensor.hpp"

#include <fmt/core.h>

#include <array>
#include <cstdlib>

#include "base/codec.hpp"
#include "base/mapping.hpp"
#include "crossdock/error.hpp"

namespace crossdock {

std::string_view nameOf(DType dtype) {
  static constexpr std::array<std::string_view, 16> kNames{
      "bf16",         "fp16",         "fp32",  "fp8_e4m3", "uint8", "int32", "int64", "fp8_e5m2",
      "fp8_e4m3fnuz", "fp8_e5m2fnuz", "ue8m0", "fp4x2",    "int8",  "bool",  "int16", "fp64"};
  const auto index = static_cast<std::size_t>(dtype);
  return index < kNames.size() ? kNames[index] : "unknown";
}

std::string nameOf(Device device) { return device.isCuda() ? fmt::format("cuda:{}", device.gpu) : "cpu"; }

std::size_t byteSize(DType dtype, std::int64_t rows, std::int64_t cols) {
  constexpr std::int64_t kLimit = std::int64_t{1} << 62;
  std::int64_t bytes = 0;
  if (rows < 0 || cols < 0 || __builtin_mul_overflow(rows, cols, &bytes) ||
      __builtin_mul_overflow(bytes, sizeOf(dtype), &bytes) || bytes > kLimit) {
    throw Error(ErrorCode::kInvalidArgument,
                fmt::format("a {} tensor of shape [{}, {}] cannot exist; sizes must not be negative, and the whole "
                            "must be at most 2^62 bytes",
                            nameOf(dtype), rows, cols));
  }
  return static_cast<std::size_t>(bytes);
}

Tensor Tensor::view(const void* data, DType dtype, std::int64_t rows, std::int64_t cols) {
  return {.data = const_cast<void*>(data), .dtype = dtype, .rows = rows, .cols = cols, .rowStride = cols};
}

Tensor Tensor::empty(DType dtype, std::int64_t rows, std::int64_t cols) {
  constexpr std::size_t kAlignment = 64;
  const std::size_t bytes = byteSize(dtype, rows, cols);
  // Aligning by hand keeps small tensors on malloc's fast path, which aligned_alloc leaves.
  void* block = std::malloc(bytes + kAlignment);
  if (block == nullptr) {
    throw Error(ErrorCode::kOutOfMemory, fmt::format("cannot allocate {} bytes for a tensor of shape [{}, {}]; use a "
                                                     "smaller batch or free some memory",
                                                     bytes, rows, cols));
  }
  if (bytes >= 2 * base::kHugePageBytes) base::preferHugePages({static_cast<std::byte*>(block), bytes});
  const std::size_t skip = kAlignment - reinterpret_cast<std::uintptr_t>(block) % kAlignment;
  Tensor tensor = view(static_cast<std::byte*>(block) + skip, dtype, rows, cols);
  tensor.owner = std::shared_ptr<void>(block, [](void* memory) { std::free(memory); });
  return tensor;
}

Tensor Tensor::clone() const {
  if (device.isCuda()) {
    throw Error(ErrorCode::kInvalidArgument, fmt::format("the tensor is on {}; use cuda::copyTo", nameOf(device)));
  }
  Tensor copy = empty(dtype, rows, cols);
  const std::size_t size = sizeOf(dtype);
  for (std::int64_t r = 0; r < rows && cols > 0; ++r) {
    if (colStride == 1) {
      base::copyBytes(copy.row(r), row(r), rowBytes());
      continue;
    }
    for (std::int64_t c = 0; c < cols; ++c)
      base::copyBytes(copy.row(r) + c * size, row(r) + c * colStride * size, size);
  }
  return copy;
}

}  // namespace crossdock
