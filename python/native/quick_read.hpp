#pragma once

#include <nanobind/nanobind.h>

#include <optional>

#include "crossdock/tensor.hpp"

namespace crossdock::python {

/// Reads the commonest tensors in one call, through DLPack's table of C functions, in place of five Python attributes.
class QuickReader {
 public:
  /// Reads nothing if this version of `tensorType` has no such table.
  explicit QuickReader(nanobind::handle tensorType);

  /// Nothing, and no error, unless `object` is a plain matrix on the host, of BF16, FP32, int32 or int64.
  [[nodiscard]] std::optional<Tensor> read(nanobind::handle object) const;

 private:
  struct Table;
  nanobind::handle tensorType_;
  const Table* table_ = nullptr;
};

}  // namespace crossdock::python
