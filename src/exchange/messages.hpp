#pragma once

// What ranks tell each other. Decoding checks every length, and throws kProtocol.

#include <array>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "base/codec.hpp"
#include "crossdock/error.hpp"
#include "exchange/hooks.hpp"
#include "plan/inbound.hpp"

namespace crossdock::exchange {

/// Raised with any change to these formats or to the shared memory's layout. Ranks compare it at set-up.
inline constexpr std::uint32_t kProtocolVersion = 3;

enum class MessageType : std::uint16_t {
  // The calls' lane.
  kHeader,   ///< Header, then Counts (dispatch) or Exposure (combine, within a node).
  kGrant,    ///< Grant.
  kRows,     ///< Between nodes: whole tokens, laid out as in cargo.hpp or returns.hpp.
  kWeights,  ///< Between nodes: a shipment's weights. Within one: empty, and says that they have been written.
  kReady,    ///< Empty: the sender's staged rows can be read.
  kDone,     ///< Empty: the sender has finished with the receiver's memory.
  // The watch's lane.
  kPing,    ///< Empty.
  kPong,    ///< Status.
  kAsk,     ///< A rank: can the receiver reach it?
  kVouch,   ///< That rank: it can.
  kNotice,  ///< Notice.
  kView,    ///< A list of ranks: the survivors, as the sender sees them.
  kParcel,  ///< A key and bytes: the sender's part of an all-gather among survivors.
  // On GPUs alone.
  kWindow,    ///< The calls' lane, between nodes: where the receiver is to write its rows.
  kBulletin,  ///< The watch's lane: see Bulletins.
};

/// An error on its way to other ranks.
struct Fault {
  ErrorCode code;
  std::string text;
};

/// What all ranks must agree on in one call.
struct Signature {
  enum Field : std::uint8_t {
    kKind,
    kRoute,
    kTag,
    kDType,
    kHidden,
    kTopk,
    kExperts,
    kPlacement,
    kLayout,
    kAlignment,
    kExpertStride,
    kMaxTokens,
    kMasked,
    kScalesDType,
    kScalesCols,
    kWeights,
    kReduction,
    kRowValues,
    kFields
  };
  /// The value of an option that was not given.
  static constexpr std::int64_t kNone = -1;
  enum Weights : std::uint8_t { kNoWeights, kGivenWeights, kDispatchedWeights };

  std::int64_t& operator[](Field field) { return values[field]; }
  std::int64_t operator[](Field field) const { return values[field]; }
  friend bool operator==(const Signature&, const Signature&) = default;

  std::array<std::int64_t, kFields> values{};
};

/// Opens every call, from every rank to every rank. Nothing follows one that has a fault.
struct Header {
  Signature signature{};
  std::optional<Fault> fault{};
  bool unattended = false;  ///< On GPUs: the sender's host does not wait to learn how the call ends.
  float waitedSeconds = 0;  ///< For headers, in all earlier calls; see Standings.
};

struct Counts {
  plan::Load heaviest{};                   ///< The most that the sender adds to any one output.
  plan::Load room{};                       ///< What the sender's own output is already sure to hold.
  std::int32_t tokens = 0;                 ///< For the receiver's experts.
  std::int32_t forwarded = 0;              ///< For the receiver to forward.
  std::vector<std::int32_t> selections{};  ///< Per local expert of the receiver.
};

/// An owner's answer to the counts. Other nodes get only the fault, and only when they cannot rule one out.
struct Grant {
  std::optional<Fault> fault{};
  std::uint64_t offset = 0;            ///< Of the output, in the owner's heap.
  plan::Load size{};                   ///< What the output was laid out for.
  std::vector<std::int32_t> shares{};  ///< For each source that the receiver holds; see Inbound::appendShare.
};

/// Where in the sender's heap its node finds the input of a combine.
struct Exposure {
  enum Form : std::uint64_t {
    kInPlace,
    kCopied,     ///< Readable after kReady.
    kPresummed,  ///< Likewise, and one row per record: the sum of its rows on this rank.
  };
  Form form = kInPlace;
  std::uint64_t rows = 0;
  std::uint64_t stride = 0;
  std::uint64_t values = 0;   ///< [records, K] floats to read, if the call has row values.
  std::uint64_t weights = 0;  ///< [records, K] floats to write, if presumming needs weights that it lacks.
};

struct Status {
  std::uint64_t call = 0;  ///< The one that it is in, or else the next.
  bool busy = false;       ///< It is in a call, or has just lost a timeout to a rank that it masked.
  Phase phase = Phase::kHeaders;
};

/// Says that the sender takes no part, with the receiver, in `call` or any later one.
struct Notice {
  enum Kind : std::uint8_t { kBroken, kCutOff, kClosed };
  Kind kind = kBroken;
  std::uint64_t call = 0;
  Error cause{ErrorCode::kRankGone, ""};
};

void encode(base::Encoder& out, const std::optional<Fault>& fault);
void encode(base::Encoder& out, const Header& header);
void encode(base::Encoder& out, const Counts& counts);
void encode(base::Encoder& out, const Grant& grant);
void encode(base::Encoder& out, const Exposure& exposure);
void encode(base::Encoder& out, const Status& status);
void encode(base::Encoder& out, const Notice& notice);

void decode(base::Decoder& in, std::optional<Fault>& fault);
void decode(base::Decoder& in, Header& header);
void decode(base::Decoder& in, Counts& counts);
void decode(base::Decoder& in, Grant& grant);
void decode(base::Decoder& in, Exposure& exposure);
void decode(base::Decoder& in, Status& status);
/// These three also check the ranks named against the job's `ranks`. A list comes back ascending and distinct.
void decode(base::Decoder& in, Notice& notice, int ranks);
[[nodiscard]] int decodeRank(base::Decoder& in, int ranks);
[[nodiscard]] std::vector<int> decodeRanks(base::Decoder& in, int ranks);

}  // namespace crossdock::exchange
