#include "quick_read.hpp"

#include <nanobind/ndarray.h>

namespace crossdock::python {

namespace dlpack = nanobind::dlpack;

/// The start of DLPackExchangeAPI, whose layout is fixed within a major version.
struct QuickReader::Table {
  std::uint32_t major;
  std::uint32_t minor;
  const void* olderTable;
  const void* allocate;
  const void* exportOwning;
  const void* importOwning;
  /// Optional. The view holds until Python runs again. Returns nonzero, with an exception set, on failure.
  int (*describe)(void* object, dlpack::dltensor* out);
};

namespace {

std::optional<DType> commonType(dlpack::dtype type) {
  const auto is = [&](dlpack::dtype_code code, std::uint8_t bits) {
    return type == dlpack::dtype{static_cast<std::uint8_t>(code), bits, 1};
  };
  if (is(dlpack::dtype_code::Bfloat, 16)) return DType::kBF16;
  if (is(dlpack::dtype_code::Float, 32)) return DType::kFP32;
  if (is(dlpack::dtype_code::Int, 64)) return DType::kInt64;
  if (is(dlpack::dtype_code::Int, 32)) return DType::kInt32;
  return std::nullopt;
}

}  // namespace

QuickReader::QuickReader(nanobind::handle tensorType) : tensorType_(tensorType) {
  constexpr const char* kName = "dlpack_exchange_api";
  const nanobind::object capsule = nanobind::getattr(tensorType, "__dlpack_c_exchange_api__", nanobind::none());
  if (PyCapsule_IsValid(capsule.ptr(), kName) == 0) return;
  const auto* table = static_cast<const Table*>(PyCapsule_GetPointer(capsule.ptr(), kName));
  if (table->major == 1 && table->describe != nullptr) table_ = table;
}

std::optional<Tensor> QuickReader::read(nanobind::handle object) const {
  if (table_ == nullptr || !object.type().is(tensorType_)) return std::nullopt;
  dlpack::dltensor seen;
  if (table_->describe(object.ptr(), &seen) != 0) {
    PyErr_Clear();
    return std::nullopt;
  }
  const std::optional<DType> dtype = commonType(seen.dtype);
  const bool isPlain = seen.ndim == 2 && seen.data != nullptr && seen.strides != nullptr;
  if (!dtype || !isPlain || seen.device.device_type != nanobind::device::cpu::value) return std::nullopt;

  Tensor tensor =
      Tensor::view(static_cast<std::byte*>(seen.data) + seen.byte_offset, *dtype, seen.shape[0], seen.shape[1]);
  // Torch gives a dimension of one element any stride.
  if (tensor.cols > 1 && tensor.rows > 0) tensor.colStride = seen.strides[1];
  if (tensor.rows > 1) tensor.rowStride = seen.strides[0];
  return tensor;
}

}  // namespace crossdock::python
