#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "base/codec.hpp"

namespace crossdock::base {

/// Every two ranks share a pipe per lane, so that a call's stalled rows never hold up news of a fault.
enum class Lane : std::uint8_t { kCalls, kWatch };
inline constexpr std::size_t kLanes = 2;

/// An ordered, bounded flow of slots to one peer, and another back. No method blocks.
class Pipe {
 public:
  Pipe() = default;
  Pipe(const Pipe&) = delete;
  Pipe& operator=(const Pipe&) = delete;
  virtual ~Pipe() = default;

  /// The size of a slot; a multiple of 16.
  [[nodiscard]] virtual std::size_t capacity() const = 0;

  /// The next slot to fill, or nothing while the ring is full.
  [[nodiscard]] virtual std::span<std::byte> claim() = 0;
  /// Sends the first `bytes` (positive) of the claimed slot.
  virtual void publish(std::size_t bytes) = 0;
  /// Whether everything published will arrive without further help from this rank.
  [[nodiscard]] virtual bool drained() const = 0;

  /// The oldest slot received, or nothing.
  [[nodiscard]] virtual Bytes front() = 0;
  /// Hands that slot back to the peer.
  virtual void release() = 0;
};

}  // namespace crossdock::base
