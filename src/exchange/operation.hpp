#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <variant>
#include <vector>

#include "base/clock.hpp"
#include "crossdock/calls.hpp"
#include "exchange/agreement.hpp"
#include "exchange/context.hpp"
#include "exchange/roll.hpp"
#include "plan/route_tables.hpp"

namespace crossdock::exchange {

using Outcome = std::variant<std::monostate, Dispatched, Combined, Error>;

/// Whether calls on `route` are masked; unknown if it is empty.
[[nodiscard]] inline std::optional<bool> maskingOf(const Route& route) {
  return route.tables() ? std::optional(route.tables()->masked) : std::nullopt;
}

/// One collective call, as a state machine that any thread may resume. This class exchanges the headers, by which
/// bad input or a mismatch anywhere ends the call in the same error everywhere; on its own, it is a barrier.
///
/// An error that leaves the exchange usable becomes the outcome. Whatever the methods throw breaks the exchange.
class Operation {
 public:
  /// `masked` is unknown for a call that is sure to be refused; such a call skips whichever ranks are already masked.
  explicit Operation(CallKind kind, std::optional<bool> masked = false);
  Operation(const Operation&) = delete;
  Operation& operator=(const Operation&) = delete;
  virtual ~Operation() = default;

  /// Makes the call fail on all ranks. Only before begin().
  void refuse(Fault fault) { header_.fault = std::move(fault); }

  /// Sends `flag` as Header::unattended, and raises it if any rank's header has. Only before begin().
  void poolUnattended(bool& flag) {
    header_.unattended = flag;
    unattended_ = &flag;
  }

  /// Before anything is sent.
  void attach(Context& context, std::uint64_t number);
  void begin();
  /// Does a bounded amount of work without blocking. True if it got anywhere.
  bool step();
  /// Appends the ranks without which the last step could get no further.
  void listAwaited(std::vector<int>& ranks) const;
  /// The call will never finish: keeps what a late rank may still write from being leased again.
  virtual void abandon() {}
  /// Whether the last step waits for something that will not wake a sleeping thread.
  [[nodiscard]] virtual bool isPolling() const { return false; }

  [[nodiscard]] CallKind kind() const { return static_cast<CallKind>(header_.signature[Signature::kKind]); }
  [[nodiscard]] bool isMasked() const { return header_.signature[Signature::kMasked] != 0; }
  [[nodiscard]] std::uint64_t number() const { return number_; }
  [[nodiscard]] Phase phase() const { return phase_; }
  [[nodiscard]] const Error* error() const { return std::get_if<Error>(&outcome_); }
  /// There is one from Phase::kFlush on.
  [[nodiscard]] Outcome takeOutcome() { return std::move(outcome_); }

 protected:
  /// Checks the input, fills in the signature, and leases what it can. Throws for bad input.
  virtual void prepare() {}
  /// Appends to the header for `peer`. Says whether rows for it follow at once.
  virtual Post::When writeBody(int peer, base::Encoder& out);
  /// Only for headers that agree with this rank's.
  virtual void readBody(int peer, base::Decoder& in);
  /// The rest of step(). It runs in Phase::kHeaders too, for as long as no header has disagreed.
  virtual bool advance();
  /// The rest of listAwaited(), for the phases between the headers and the flush.
  virtual void listBlockers(std::vector<int>& ranks) const;

  [[nodiscard]] Context& context() const { return *context_; }
  [[nodiscard]] const plan::Paths& paths() const { return context_->paths(isMasked()); }
  [[nodiscard]] Post& post() const { return context_->mesh->calls(); }
  [[nodiscard]] Signature& signature() { return header_.signature; }
  [[nodiscard]] bool allAgree() const { return headers_.complete(); }
  [[nodiscard]] bool nodeAgrees() const;
  /// The members that have given up on this call, so that what was read of their memory may be garbage.
  [[nodiscard]] std::vector<int> distrusted() const;

  void enter(Phase phase);
  /// Sends an empty message to the node's other ranks.
  void tellNode(MessageType type) const;
  void finish(Outcome outcome);

 private:
  void readHeader(int peer, base::Decoder& in);

  Context* context_ = nullptr;
  std::uint64_t number_ = 0;
  Phase phase_ = Phase::kHeaders;
  Header header_;
  bool* unattended_ = nullptr;
  Outcome outcome_;

  Roll headers_{MessageType::kHeader};
  std::optional<base::Clock::time_point> waitingSince_;
  double waitedSeconds_ = 0;
  Faults faults_;
  std::map<int, Signature> dissenters_;
};

}  // namespace crossdock::exchange
