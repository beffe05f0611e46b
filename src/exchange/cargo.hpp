#pragma once

// How what a token carries is laid out: in an owner's output, and on the wire.

#include <cstddef>
#include <cstdint>

#include "base/codec.hpp"
#include "crossdock/tensor.hpp"
#include "device/rows.hpp"
#include "plan/inbound.hpp"

namespace crossdock::exchange {

/// The bytes of each part of a token; 0 for a part that this call does not carry.
struct CargoSizes {
  std::size_t ids = 0;  ///< Only while a route is being planned.
  std::size_t weights = 0;
  std::size_t scales = 0;
  std::size_t row = 0;

  /// On the wire a token is its index, then its parts in the order above. A long row is aligned for vector loads.
  [[nodiscard]] std::size_t rowOffset() const { return aligned(sizeof(std::int32_t) + ids + weights + scales); }
  [[nodiscard]] std::size_t wireBytes() const { return rowOffset() + aligned(row); }
  [[nodiscard]] std::size_t aligned(std::size_t bytes) const {
    return row >= 2048 ? base::roundUp(bytes, 32) : base::roundUp(bytes, alignof(std::int32_t));
  }
};

/// One token, wherever it lies.
struct TokenView {
  std::int32_t index;
  const std::byte* ids;
  const std::byte* weights;
  const std::byte* scales;
  const std::byte* row;

  [[nodiscard]] static TokenView onWire(const std::byte* wire, const CargoSizes& sizes) {
    TokenView token{};
    base::copyBytes(&token.index, wire, sizeof token.index);
    token.ids = wire + sizeof token.index;
    token.weights = token.ids + sizes.ids;
    token.scales = token.weights + sizes.weights;
    token.row = wire + sizes.rowOffset();
    return token;
  }

  void toWire(std::byte* wire, const CargoSizes& sizes) const {
    std::byte* const target = wire + sizes.rowOffset();
    device::copyRow(row, {&target, 1}, sizes.row, device::Store::kCached);
    const auto put = [&](const void* part, std::size_t bytes) {
      base::copyBytes(wire, part, bytes);
      wire += bytes;
    };
    put(&index, sizeof index);
    put(ids, sizes.ids);
    put(weights, sizes.weights);
    put(scales, sizes.scales);
  }
};

/// An output is one lease: the token index, ids and weights of each record, then scales, then rows. These are the
/// offsets of its planes, which the owner and its writers each work out from the grant.
struct Planes {
  Planes() = default;
  /// Throws kInvalidArgument if they do not fit 64 bits.
  Planes(const CargoSizes& sizes, const plan::Load& size) {
    const auto bytes = [](std::int64_t count, std::size_t each) {
      return byteSize(DType::kUInt8, count, static_cast<std::int64_t>(each));
    };
    constexpr std::size_t kLine = 64;
    constexpr std::size_t kPage = 4096;
    ids = bytes(size.records, sizeof(std::int32_t));
    weights = ids + bytes(size.records, sizes.ids);
    scales = base::roundUp(bytes(size.records, sizeof(std::int32_t) + sizes.ids + sizes.weights), kLine);
    rows = base::roundUp(scales + bytes(size.rows, sizes.scales), kPage);
    end = bytes(1, rows + bytes(size.rows, sizes.row));
  }

  std::size_t ids = 0;
  std::size_t weights = 0;
  std::size_t scales = 0;
  std::size_t rows = 0;
  std::size_t end = 0;
};

}  // namespace crossdock::exchange
