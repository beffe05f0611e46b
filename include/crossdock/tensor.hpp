#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string_view>

namespace crossdock {

/// Dispatch moves any of these unchanged; use kUInt8 for formats not listed, such as FP4 and UE8M0.
enum class DType : std::uint8_t { kBF16, kFP16, kFP32, kFP8E4M3, kUInt8, kInt32, kInt64 };

[[nodiscard]] constexpr std::size_t sizeOf(DType dtype) {
  switch (dtype) {
    case DType::kBF16:
    case DType::kFP16:
      return 2;
    case DType::kFP32:
    case DType::kInt32:
      return 4;
    case DType::kInt64:
      return 8;
    default:
      return 1;
  }
}

/// Whether rows of this type can be summed.
[[nodiscard]] constexpr bool isSummable(DType dtype) { return dtype <= DType::kFP32; }

/// "bf16", "fp16", "fp32", "fp8_e4m3", "uint8", "int32" or "int64".
[[nodiscard]] std::string_view nameOf(DType dtype);

/// The bytes in `rows` x `cols` elements. Throws kInvalidArgument if a size is negative or the total exceeds 2^62.
[[nodiscard]] std::size_t byteSize(DType dtype, std::int64_t rows, std::int64_t cols);

/// A matrix in host memory. Copying a Tensor shares its elements.
struct Tensor {
  void* data = nullptr;  ///< May be null if there are no elements.
  DType dtype = DType::kBF16;
  std::int64_t rows = 0;
  std::int64_t cols = 0;
  std::int64_t rowStride = 0;  ///< In elements; not negative.
  std::int64_t colStride = 1;
  std::shared_ptr<void> owner{};  ///< Keeps `data` alive; null if it is borrowed. Its deleter must not use an exchange.

  /// Borrows contiguous memory. Crossdock never writes through a tensor that it was given as input.
  [[nodiscard]] static Tensor view(const void* data, DType dtype, std::int64_t rows, std::int64_t cols);
  /// Allocates contiguous, uninitialised, ordinary memory, aligned to 64 bytes.
  [[nodiscard]] static Tensor empty(DType dtype, std::int64_t rows, std::int64_t cols);

  /// A contiguous copy in ordinary memory.
  [[nodiscard]] Tensor clone() const;

  [[nodiscard]] std::size_t rowBytes() const { return static_cast<std::size_t>(cols) * sizeOf(dtype); }
  [[nodiscard]] std::size_t strideBytes() const { return static_cast<std::size_t>(rowStride) * sizeOf(dtype); }
  template <typename T = std::byte>
  [[nodiscard]] T* row(std::int64_t index) const {
    return reinterpret_cast<T*>(static_cast<std::byte*>(data) + static_cast<std::size_t>(index) * strideBytes());
  }
};

}  // namespace crossdock
