#pragma once

// Plain conversions, kept apart from the library's kernels so that the probe can judge those.

#include <cstddef>
#include <span>

#include "crossdock/tensor.hpp"

namespace crossdock::tools {

/// `dtype` is BF16, FP16, FP32 or FP8 E4M3, and `row` holds as many elements as `values`.
void decodeRow(DType dtype, const std::byte* row, std::span<float> values);
/// Rounds to nearest even. For FP8, the values are finite and at most 448 in size.
void encodeRow(DType dtype, std::span<const float> values, std::byte* row);
/// Encodes and decodes in place.
void roundRow(DType dtype, std::span<float> values);

}  // namespace crossdock::tools
