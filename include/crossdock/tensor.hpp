#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>
#include <string_view>

namespace crossdock {

/// Dispatch moves any of these unchanged; use kUInt8 for formats not listed.
enum class DType : std::uint8_t {
  kBF16,
  kFP16,
  kFP32,
  kFP8E4M3,
  kUInt8,
  kInt32,
  kInt64,
  // Nothing computes with the rest. They have names so that ranks notice when they disagree about them.
  kFP8E5M2,
  kFP8E4M3Fnuz,
  kFP8E5M2Fnuz,
  kUE8M0,
  kFP4x2,
  kInt8,
  kBool,
  kInt16,
  kFP64,
};

[[nodiscard]] constexpr std::size_t sizeOf(DType dtype) {
  switch (dtype) {
    case DType::kBF16:
    case DType::kFP16:
    case DType::kInt16:
      return 2;
    case DType::kFP32:
    case DType::kInt32:
      return 4;
    case DType::kInt64:
    case DType::kFP64:
      return 8;
    default:
      return 1;
  }
}

/// Whether rows of this type can be summed.
[[nodiscard]] constexpr bool isSummable(DType dtype) { return dtype <= DType::kFP32; }

/// "bf16", "fp16", "fp32", "fp8_e4m3", "uint8", "int32", "int64" and so on.
[[nodiscard]] std::string_view nameOf(DType dtype);

/// The bytes in `rows` x `cols` elements. Throws kInvalidArgument if a size is negative or the total exceeds 2^62.
[[nodiscard]] std::size_t byteSize(DType dtype, std::int64_t rows, std::int64_t cols);

/// Where memory lies: on the host, or on a GPU.
struct Device {
  int gpu = -1;  ///< The CUDA device's index; -1 for the host.

  [[nodiscard]] static constexpr Device cpu() { return {}; }
  [[nodiscard]] static constexpr Device cuda(int index = 0) { return {index}; }
  [[nodiscard]] constexpr bool isCuda() const { return gpu >= 0; }

  friend bool operator==(const Device&, const Device&) = default;
};

/// "cpu", or "cuda:0" and so on.
[[nodiscard]] std::string nameOf(Device device);

/// A matrix. Copying a Tensor shares its elements.
struct Tensor {
  void* data = nullptr;  ///< May be null if there are no elements.
  DType dtype = DType::kBF16;
  std::int64_t rows = 0;
  std::int64_t cols = 0;
  std::int64_t rowStride = 0;  ///< In elements; not negative.
  std::int64_t colStride = 1;
  std::shared_ptr<void> owner{};  ///< Keeps `data` alive; null if it is borrowed. Its deleter must not use an exchange.
  Device device{};

  /// Borrows contiguous host memory. Crossdock never writes through a tensor that it was given as input.
  [[nodiscard]] static Tensor view(const void* data, DType dtype, std::int64_t rows, std::int64_t cols);
  /// Allocates contiguous, uninitialised, ordinary host memory, aligned to 64 bytes.
  [[nodiscard]] static Tensor empty(DType dtype, std::int64_t rows, std::int64_t cols);

  /// A contiguous copy in ordinary memory. For host tensors; see cuda::copyTo for others.
  [[nodiscard]] Tensor clone() const;

  [[nodiscard]] std::size_t rowBytes() const { return static_cast<std::size_t>(cols) * sizeOf(dtype); }
  [[nodiscard]] std::size_t strideBytes() const { return static_cast<std::size_t>(rowStride) * sizeOf(dtype); }
  template <typename T = std::byte>
  [[nodiscard]] T* row(std::int64_t index) const {
    return reinterpret_cast<T*>(static_cast<std::byte*>(data) + static_cast<std::size_t>(index) * strideBytes());
  }
};

}  // namespace crossdock
