#include "common/job/wire.hpp"

#include <fmt/core.h>

#define XXH_INLINE_ALL
#include <xxhash.h>

#include <algorithm>

#include "crossdock/environment.hpp"
#include "crossdock/placement.hpp"
#include "hooks/system.hpp"

namespace crossdock::tools::job {
namespace {

constexpr std::size_t kFrameHeaderBytes = sizeof(FrameKind) + sizeof(std::uint32_t);
static_assert(Placement::kMaxRanks * sizeof(int) < kMaxFailureBody, "a failure can name every rank");

void require(bool holds, const char* what) {
  if (!holds) throw Error(ErrorCode::kProtocol, fmt::format("a rendezvous message has {}", what));
}

/// Text from the wire ends up on terminals and in logs.
std::string printable(std::string text) {
  std::ranges::replace_if(
      text, [](unsigned char c) { return c < ' ' || c > '~'; }, '?');
  return text;
}

}  // namespace

std::string encodeFrame(FrameKind kind, std::string_view body) {
  return hooks::Encoder().put(kind).putText(body).text();
}

std::optional<Frame> FrameReader::next(std::size_t maxBody) {
  if (buffer_.empty()) return std::nullopt;
  hooks::Decoder header(buffer_);
  const auto kind = header.get<FrameKind>();
  require(kind >= FrameKind::kGreeting && kind <= FrameKind::kResult, "an unknown kind");
  if (buffer_.size() < kFrameHeaderBytes) return std::nullopt;
  const std::size_t length = header.get<std::uint32_t>();
  require(length <= maxBody, "an impossible length");
  if (buffer_.size() - kFrameHeaderBytes < length) return std::nullopt;
  Frame frame{kind, buffer_.substr(kFrameHeaderBytes, length)};
  buffer_.erase(0, kFrameHeaderBytes + length);
  return frame;
}

Digest digestOf(std::string_view text) {
  const XXH128_hash_t hash = XXH3_128bits(text.data(), text.size());
  return {hash.low64, hash.high64};
}

std::string encodeHello(const Hello& hello) {
  hooks::Encoder body;
  body.put(hello.token).put(hello.job).putText(hello.version).put(hello.rank).put(hello.ranks).putText(hello.process);
  return body.text();
}

Hello decodeHello(std::string_view body) {
  hooks::Decoder in(body);
  Hello hello{in.get<Digest>(), in.get<Digest>(), printable(in.getText()),
              in.get<int>(),    in.get<int>(),    printable(in.getText())};
  require(in.empty(), "bytes left over");
  require(hello.rank >= 0 && hello.rank < hello.ranks && hello.ranks <= Placement::kMaxRanks, "an impossible rank");
  return hello;
}

std::string encodeOffer(const Offer& offer) {
  return hooks::Encoder().put(offer.patienceSeconds).text() + std::string(offer.bytes);
}

Offer decodeOffer(std::string_view body) {
  const auto patience = hooks::Decoder(body).get<double>();
  require(patience >= 0 && patience <= kMaxTimeoutSeconds, "an impossible timeout");
  return {patience, body.substr(sizeof patience)};
}

std::string encodeFailure(const Error& error) {
  return hooks::Encoder().put(error.code()).putText(error.what()).putList(error.ranks()).text();
}

Error decodeFailure(std::string_view body, int ranks) {
  hooks::Decoder in(body);
  const auto code = in.get<ErrorCode>();
  require(code <= ErrorCode::kSystem, "an unknown error code");
  const std::string message = printable(in.getText());
  std::vector<int> named;
  in.getList(named);
  require(in.empty(), "bytes left over");
  int previous = -1;
  for (const int rank : named) {
    require(rank > previous && rank < ranks, "an impossible rank");
    previous = rank;
  }
  return {code, message, named};
}

}  // namespace crossdock::tools::job
