// The input is one byte that says how the stream is cut into reads, and then the stream.

#include <algorithm>

#include "common/job/wire.hpp"
#include "crossdock/environment.hpp"
#include "fuzz/target.hpp"

namespace crossdock::fuzz {
namespace {

using namespace tools::job;

constexpr int kSeats = 8;

bool isPrintable(std::string_view text) {
  return std::all_of(text.begin(), text.end(), [](char c) { return c >= ' ' && c <= '~'; });
}

void checkHello(const std::string& body) {
  const Hello hello = decodeHello(body);
  check(hello.rank >= 0 && hello.rank < hello.ranks, "a hello's rank has a seat");
  check(isPrintable(hello.version) && isPrintable(hello.process), "a hello can be printed");
  check(encodeHello(hello).size() == body.size() && decodeHello(encodeHello(hello)) == hello, "a hello round-trips");
}

void checkOffer(const std::string& body) {
  const Offer offer = decodeOffer(body);
  check(offer.patienceSeconds >= 0 && offer.patienceSeconds <= kMaxTimeoutSeconds, "a deadline fits the clock");
  check(encodeOffer(offer) == body, "an offer round-trips");
}

void checkFailure(const std::string& body) {
  const Error error = decodeFailure(body, kSeats);
  const std::vector<int>& ranks = error.ranks();
  check(isPrintable(error.what()), "a failure can be printed");
  check(std::is_sorted(ranks.begin(), ranks.end()) && (ranks.empty() || (ranks[0] >= 0 && ranks.back() < kSeats)),
        "a failure names real ranks");
  check(encodeFailure(error).size() == body.size(), "a failure round-trips");
}

void parseFrames(std::string_view input) {
  refuseUnless(!input.empty());
  const std::size_t readSize = 1 + static_cast<unsigned char>(input.front());
  const std::string_view stream = input.substr(1);
  FrameReader reader;
  std::string reencoded;
  for (std::size_t at = 0; at < stream.size(); at += readSize) {
    reader.append(stream.substr(at, readSize));
    while (const auto frame = reader.next(kMaxHelloBody)) {
      check(frame->body.size() <= kMaxHelloBody, "a frame keeps to its limit");
      reencoded += encodeFrame(frame->kind, frame->body);
      check(stream.starts_with(reencoded), "frames do not depend on how the stream was cut");
      if (frame->kind == FrameKind::kHello) checkHello(frame->body);
      if (frame->kind == FrameKind::kOffer) checkOffer(frame->body);
      if (frame->kind == FrameKind::kFailure) checkFailure(frame->body);
    }
  }
}

Inputs rendezvousSeeds() {
  const std::string hello =
      encodeFrame(FrameKind::kHello, encodeHello({digestOf("token"), digestOf("job"), "0.1.0", 3, kSeats, "a rank"}));
  const std::string offer = encodeFrame(FrameKind::kOffer, encodeOffer({2.5, "bytes"}));
  const std::string failure = encodeFrame(FrameKind::kFailure, encodeFailure({ErrorCode::kTimeout, "late", {1, 2, 7}}));
  return {'\0' + hello + offer, '\x7f' + offer, '\x06' + failure,
          '\x10' + encodeFrame(FrameKind::kGreeting, kGreeting) + encodeFrame(FrameKind::kWelcome) +
              encodeFrame(FrameKind::kResult, "all") + failure};
}

}  // namespace

Targets rendezvousTargets() { return {{"rendezvous", 20000, parseFrames, rendezvousSeeds(), ErrorCode::kProtocol}}; }

}  // namespace crossdock::fuzz
