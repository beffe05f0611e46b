#pragma once

// The byte format of everything that ranks tell each other: little-endian values, and lists behind a 32-bit length.

#include <bit>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <span>
#include <string>
#include <string_view>
#include <type_traits>
#include <vector>

#include "crossdock/error.hpp"

namespace crossdock::base {

static_assert(std::endian::native == std::endian::little);

using Bytes = std::span<const std::byte>;

[[nodiscard]] inline Bytes bytesOf(std::string_view text) { return std::as_bytes(std::span(text)); }

/// `value` rounded up to a multiple of `step`.
template <typename T>
[[nodiscard]] constexpr T roundUp(T value, std::type_identity_t<T> step) {
  return (value + step - 1) / step * step;
}

/// memcpy, except that null pointers are fine when there is nothing to copy.
inline void copyBytes(void* target, const void* source, std::size_t bytes) {
  if (bytes != 0) std::memcpy(target, source, bytes);
}

class Encoder {
 public:
  template <typename T>
  Encoder& put(const T& value) {
    static_assert(std::has_unique_object_representations_v<T> || std::is_floating_point_v<T>, "padding would leak");
    buffer_.append(reinterpret_cast<const char*>(&value), sizeof value);
    return *this;
  }
  template <typename List>
  Encoder& putList(const List& list) {
    put(static_cast<std::uint32_t>(list.size()));
    if (!list.empty()) buffer_.append(reinterpret_cast<const char*>(list.data()), list.size() * sizeof *list.data());
    return *this;
  }
  Encoder& putText(std::string_view text) { return putList(text); }

  /// Starts over, keeping the buffer.
  Encoder& clear() {
    buffer_.clear();
    return *this;
  }
  [[nodiscard]] const std::string& text() const { return buffer_; }
  [[nodiscard]] Bytes bytes() const { return bytesOf(buffer_); }

 private:
  std::string buffer_;
};

/// Throws kProtocol instead of reading past the end, and never allocates more than the input holds.
class Decoder {
 public:
  explicit Decoder(Bytes bytes) : rest_(bytes) {}
  explicit Decoder(std::string_view text) : rest_(bytesOf(text)) {}

  Bytes take(std::size_t count) {
    if (count > rest_.size()) throw Error(ErrorCode::kProtocol, "a message is shorter than its contents");
    const Bytes taken = rest_.first(count);
    rest_ = rest_.subspan(count);
    return taken;
  }
  template <typename T>
  [[nodiscard]] T get() {
    static_assert(std::is_trivially_copyable_v<T> && !std::is_same_v<T, bool>, "not every byte is a bool");
    T value;
    std::memcpy(&value, take(sizeof value).data(), sizeof value);
    return value;
  }
  template <typename List>
  void getList(List& list) {
    const std::size_t count = get<std::uint32_t>();
    const Bytes bytes = take(count * sizeof *list.data());
    list.resize(count);
    copyBytes(list.data(), bytes.data(), bytes.size());
  }
  [[nodiscard]] std::string getText() {
    std::string text;
    getList(text);
    return text;
  }

  [[nodiscard]] bool empty() const { return rest_.empty(); }

 private:
  Bytes rest_;
};

}  // namespace crossdock::base
