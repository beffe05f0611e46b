#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "crossdock/tensor.hpp"
#include "node/heap.hpp"
#include "plan/inbound.hpp"

namespace crossdock::exchange {

/// Kernels take any distance between rows, but the elements of a row must be adjacent.
inline void packColumns(Tensor& tensor) {
  if (tensor.cols > 1 && tensor.colStride != 1) tensor = tensor.clone();
}

/// Makes the whole of a small table adjacent and aligned for its type.
inline void packTable(Tensor& tensor) {
  const bool aligned = reinterpret_cast<std::uintptr_t>(tensor.data) % sizeOf(tensor.dtype) == 0;
  if (!aligned || tensor.colStride != 1 || tensor.rowStride != tensor.cols) tensor = tensor.clone();
}

/// Appends the bytes under `rows`, in a plane that starts at `plane`.
inline void appendBytesOf(std::span<const plan::RowRange> rows, std::size_t plane, std::size_t rowBytes,
                          std::vector<node::Range>& ranges) {
  for (const plan::RowRange range : rows) {
    ranges.push_back({plane + range.first * rowBytes, plane + (range.first + range.count) * rowBytes});
  }
}

[[nodiscard]] inline Tensor tensorIn(std::shared_ptr<node::Lease> lease, std::size_t offset, DType dtype,
                                     std::int64_t rows, std::int64_t cols) {
  Tensor tensor = Tensor::view(lease->data() + offset, dtype, rows, cols);
  tensor.owner = std::move(lease);
  return tensor;
}

/// Leases `rows` rows, of which only those in `filled` take memory.
[[nodiscard]] inline std::shared_ptr<node::Lease> leaseRows(node::Heap& heap, DType dtype, std::int64_t rows,
                                                            std::int64_t cols, std::span<const plan::RowRange> filled) {
  const std::size_t bytes = byteSize(dtype, rows, cols);
  std::vector<node::Range> backed;
  appendBytesOf(filled, 0, byteSize(dtype, 1, cols), backed);
  return heap.lease(bytes, backed);
}

}  // namespace crossdock::exchange
