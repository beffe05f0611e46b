#pragma once

// The rendezvous protocol's messages. Everything that decodes throws kProtocol on bytes that no rank would send.
//
//   hub -> rank   kGreeting, so that a rank tells nothing to a stranger's server
//   rank -> hub   kHello
//   hub -> rank   kWelcome, kRetry or kFailure
//   then rounds:  kOffer from every rank; kResult or kFailure to every rank
//
// The greeting, the hello and the failure never change shape, so that any two versions can tell each other apart.

#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "crossdock/error.hpp"

namespace crossdock::tools::job {

enum class FrameKind : std::uint8_t { kGreeting = 1, kHello, kWelcome, kRetry, kFailure, kOffer, kResult };

inline constexpr std::string_view kGreeting = "crossdock rendezvous";
inline constexpr std::size_t kMaxOfferBytes = 16 << 20;
inline constexpr std::size_t kMaxResultBytes = 1 << 30;
// The longest bodies of frames.
inline constexpr std::size_t kMaxHelloBody = 512;
inline constexpr std::size_t kMaxFailureBody = 512 << 10;
inline constexpr std::size_t kMaxOfferBody = kMaxOfferBytes + sizeof(double);

struct Frame {
  FrameKind kind;
  std::string body;
};

/// A kind, a 32-bit length and the body.
[[nodiscard]] std::string encodeFrame(FrameKind kind, std::string_view body = {});

/// Cuts a stream into frames. It holds only bytes that really came, whatever a length claims.
class FrameReader {
 public:
  void append(std::string_view bytes) { buffer_ += bytes; }
  /// The next whole frame, if there is one. Throws as soon as a length above `maxBody` shows.
  [[nodiscard]] std::optional<Frame> next(std::size_t maxBody);

 private:
  std::string buffer_;
};

using Digest = std::array<std::uint64_t, 2>;
[[nodiscard]] Digest digestOf(std::string_view text);

struct Hello {
  Digest token{};
  Digest job{};
  std::string version{};
  int rank = 0;
  int ranks = 1;
  std::string process{};  ///< Such as "process 4711 on gpu-03", for messages.

  bool operator==(const Hello&) const = default;
};
[[nodiscard]] std::string encodeHello(const Hello& hello);
/// The rank is below the size, and the texts are printable.
[[nodiscard]] Hello decodeHello(std::string_view body);

struct Offer {
  double patienceSeconds = 0;  ///< How much longer the sender will wait for the others.
  std::string_view bytes{};
};
[[nodiscard]] std::string encodeOffer(const Offer& offer);
/// The result points into `body`.
[[nodiscard]] Offer decodeOffer(std::string_view body);

[[nodiscard]] std::string encodeFailure(const Error& error);
/// The message is printable, and the ranks ascend and are below `ranks`.
[[nodiscard]] Error decodeFailure(std::string_view body, int ranks);

}  // namespace crossdock::tools::job
