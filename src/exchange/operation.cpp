#include "exchange/operation.hpp"

#include <algorithm>
#include <new>

namespace crossdock::exchange {

Operation::Operation(CallKind kind, std::optional<bool> masked) {
  header_.signature[Signature::kKind] = static_cast<std::int64_t>(kind);
  header_.signature[Signature::kMasked] = masked ? static_cast<std::int64_t>(*masked) : Signature::kNone;
}

void Operation::attach(Context& context, std::uint64_t number) {
  context_ = &context;
  number_ = number;
  std::int64_t& masked = header_.signature[Signature::kMasked];
  if (masked == Signature::kNone) masked = context.maskedRanks.empty() ? 0 : 1;
}

void Operation::begin() {
  Context& context = *context_;
  enter(Phase::kHeaders);
  try {
    if (!header_.fault) prepare();
  } catch (const Error& error) {
    if (error.breaksExchange()) throw;
    refuse({error.code(), error.what()});
  } catch (const std::bad_alloc&) {
    refuse({ErrorCode::kOutOfMemory, "there is no memory for the call's tables; use a smaller batch"});
  }

  header_.waitedSeconds = context.standings.announce(context.rank);
  // Other nodes take longest to reach, and this rank itself needs no time at all.
  headers_.expect(paths().remotes, context);
  headers_.expect(paths().members, context);
  for (const int peer : headers_.waiting()) {
    encode(context.encoder.clear(), header_);
    const Post::When when = header_.fault ? Post::When::kNow : writeBody(peer, context.encoder);
    post().send(peer, MessageType::kHeader, number_, context.encoder.bytes(), when);
  }
}

bool Operation::step() {
  if (phase_ == Phase::kFlush) {
    if (std::holds_alternative<Error>(outcome_)) post().discardBefore(number_ + 1);
    return false;
  }
  if (headers_.complete()) return advance();

  const bool moved = headers_.call(*context_, number_, [this](int peer, base::Decoder& in) { readHeader(peer, in); });
  if (!headers_.complete() && !waitingSince_) waitingSince_ = base::Clock::now();
  if (!header_.fault && faults_.empty() && dissenters_.empty()) return advance() || moved;
  if (headers_.complete()) {
    // A rank that has masked the one at fault sees no error, and goes on to write.
    if (isMasked()) abandon();
    finish(faults_.empty() ? describeMismatch(header_.signature, dissenters_, context_->topology.ranks())
                           : faults_.toError());
  }
  return moved;
}

void Operation::readHeader(int peer, base::Decoder& in) {
  if (waitingSince_) {
    const double waited = base::toSeconds(base::Clock::now() - *waitingSince_);
    context_->ledger.update([&](Statistics& totals) { totals.waitSeconds[peer] += waited; });
    if (number_ > 0) context_->standings.addWait(waited - std::exchange(waitedSeconds_, waited));
  }
  context_->quarantine.acquit(peer);
  Header header;
  decode(in, header);
  context_->standings.hear(peer, header.waitedSeconds);
  if (header.unattended && unattended_ != nullptr) *unattended_ = true;
  if (header.fault) {
    faults_.add(peer, nameOf(static_cast<CallKind>(header.signature[Signature::kKind])), *header.fault);
  } else if (header.signature != header_.signature) {
    dissenters_.emplace(peer, header.signature);
  } else if (!header_.fault) {
    readBody(peer, in);
  }
}

void Operation::listAwaited(std::vector<int>& ranks) const {
  if (phase_ == Phase::kHeaders) {
    headers_.listWaiting(ranks);
  } else if (phase_ == Phase::kFlush) {
    ranks.insert(ranks.end(), post().undrained().begin(), post().undrained().end());
  } else {
    listBlockers(ranks);
  }
}

Post::When Operation::writeBody(int /*peer*/, base::Encoder& /*out*/) { return Post::When::kNow; }

void Operation::readBody(int /*peer*/, base::Decoder& /*in*/) {}

bool Operation::advance() {
  if (allAgree()) finish({});
  return false;
}

void Operation::listBlockers(std::vector<int>& /*ranks*/) const {}

bool Operation::nodeAgrees() const {
  const std::vector<int>& waiting = headers_.waiting();
  return std::all_of(waiting.begin(), waiting.end(), [this](int rank) { return paths().memberOf[rank] < 0; });
}

std::vector<int> Operation::distrusted() const {
  std::vector<int> ranks;
  if (!context().mesh->home().alarmed()) return ranks;
  for (const int rank : paths().members) {
    const node::Neighbour* neighbour = context().mesh->neighbour(rank);
    const auto farewell = neighbour != nullptr ? neighbour->farewell() : std::nullopt;
    if (farewell && farewell->call <= number() && context().masked[rank] == 0) ranks.push_back(rank);
  }
  return ranks;
}

void Operation::enter(Phase phase) {
  phase_ = phase;
  context_->tracer.enter(phase);
  // Call 0 is the greeting at set-up, which is not the caller's.
  if (hooks().onPhase && number_ > 0) hooks().onPhase(kind(), phase);
}

void Operation::tellNode(MessageType type) const {
  for (const int rank : std::span(paths().members).subspan(1)) {
    if (context_->masked[rank] == 0) post().send(rank, type, number_);
  }
}

void Operation::finish(Outcome outcome) {
  outcome_ = std::move(outcome);
  enter(Phase::kFlush);
}

}  // namespace crossdock::exchange
