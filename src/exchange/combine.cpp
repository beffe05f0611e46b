#include "exchange/combine.hpp"

#include <algorithm>
#include <cstring>

#include "exchange/checks.hpp"
#include "exchange/signatures.hpp"
#include "exchange/tensors.hpp"

namespace crossdock::exchange {

Combine::Combine(Tensor rows, Route route, CombineOptions options)
    : Operation(CallKind::kCombine, maskingOf(route)),
      rows_(std::move(rows)),
      route_(std::move(route)),
      options_(std::move(options)) {}

void Combine::prepare() {
  checkRoute(route_, context().identity.get());
  checkCombine(Device::cpu(), rows_, route_, options_);
  signature()[Signature::kRoute] = static_cast<std::int64_t>(route().call);
  signCombine(signature(), rows_, options_);
  packColumns(rows_);
  for (Tensor& bias : options_.biases) packColumns(bias);
  if (options_.weights) packTable(*options_.weights);

  const bool perExpert = route().shape.layout == Layout::kExpert;
  recipe_ = {.dtype = rows_.dtype,
             .cols = static_cast<std::size_t>(rows_.cols),
             .rowBytes = rows_.rowBytes(),
             .topk = static_cast<std::size_t>(route().topk),
             .reduction = options_.reduction,
             .nodeParts = options_.reduction.perNode && !isMasked(),
             .topology = &context().topology,
             .members = std::vector<Readable>(paths().members.size())};
  recipe_.reduction.perRank = options_.reduction.perRank || !perExpert;
  recipe_.members.front() = {rows_.row(0), rows_.strideBytes(), !perExpert};
  for (Summer& summer : context().summers) summer.prepare(recipe_, options_.biases.size());

  const std::int64_t tokens = route_.tokens();
  result_.rows = options_.out ? *options_.out
                              : tensorIn(context().heap().lease(byteSize(rows_.dtype, tokens, rows_.cols)), 0,
                                         rows_.dtype, tokens, rows_.cols);
  expose();
  if (options_.rowValues) exposeValues();
  if (options_.weights && options_.reduction.perRank) {
    relay_.emplace(context(), number(), route(), weightsOfLeg(0), exposure_.form == Exposure::kPresummed);
    exposure_.weights = relay_->offset();
  }

  const bool withValues = options_.rowValues.has_value();
  for (const plan::Leg& leg : std::span(route().legs).subspan(1)) returners_.emplace_back(leg, recipe_, withValues);
  if (!paths().gateways.empty()) collector_.emplace(context(), number(), route(), recipe_, withValues);
  done_.expect(std::span(paths().members).subspan(1), context());
}

void Combine::expose() {
  if (paths().members.size() == 1 || route_.receivedTokens() == 0) return;
  if (const auto offset = context().heap().locate(rows_.data, spanBytes(rows_))) {
    exposure_ = {.form = Exposure::kInPlace, .rows = *offset, .stride = rows_.strideBytes()};
    return;
  }
  const bool presums = options_.reduction.perRank && route().shape.layout == Layout::kExpert;
  staging_.emplace(context(), route(), recipe_, presums);
  staged_ = false;
  exposure_ = {.form = presums ? Exposure::kPresummed : Exposure::kCopied,
               .rows = staging_->offset(),
               .stride = recipe_.rowBytes};
}

void Combine::exposeValues() {
  Tensor& given = *options_.rowValues;
  packTable(given);
  const auto& rows = route().records.slotRows;
  values_ = context().heap().lease(rows.size() * sizeof(float));
  auto* values = reinterpret_cast<float*>(values_->data());
  const bool perExpert = route().shape.layout == Layout::kExpert;
  for (std::size_t i = 0; i < rows.size(); ++i) {
    values[i] = rows[i] < 0 ? 0 : given.row<float>(0)[perExpert ? static_cast<std::size_t>(rows[i]) : i];
  }
  exposure_.values = values_->offset();
  recipe_.members.front().values = values;
  result_.slotValues = Tensor::empty(DType::kFP32, route_.tokens(), route().topk);
}

Post::When Combine::writeBody(int peer, base::Encoder& out) {
  if (paths().memberOf[peer] > 0) encode(out, exposure_);
  const bool rowsFollow = paths().memberOf[peer] < 0 && paths().holderOf[peer] == 0 && staged_;
  return rowsFollow ? Post::When::kHeld : Post::When::kNow;
}

void Combine::readBody(int peer, base::Decoder& in) {
  const int member = paths().memberOf[peer];
  if (member <= 0) return;
  Exposure exposure;
  decode(in, exposure);
  const bool presummed = exposure.form == Exposure::kPresummed;
  if (exposure.form != Exposure::kInPlace) ready_.expect(peer);
  if (presummed && relay_) relay_->addPresummer(member, exposure.weights);

  const plan::Load& used = route().memberSizes[member];
  if (used.records == 0) return;
  node::Neighbour& owner = *context().mesh->neighbour(peer);
  const std::size_t lastRow =
      byteSize(DType::kUInt8, (presummed ? used.records : used.rows) - 1, static_cast<std::int64_t>(exposure.stride));
  Readable& readable = recipe_.members[member];
  readable = {owner.resolve(exposure.rows, lastRow + recipe_.rowBytes), exposure.stride,
              presummed || route().shape.layout == Layout::kRank};
  if (values_) {
    readable.values =
        reinterpret_cast<const float*>(owner.resolve(exposure.values, used.records * recipe_.topk * sizeof(float)));
  }
}

const float* Combine::weightsOfLeg(std::size_t leg) const {
  if (options_.useDispatchedWeights) return route().legs[leg].weights.data();
  if (relay_) return relay_->ofLeg(leg);
  return leg == 0 && options_.weights ? options_.weights->row<float>(0) : nullptr;
}

bool Combine::isReturning(const Returner& returner) const {
  return !returner.finished() && context().masked[returner.source()] == 0;
}

bool Combine::advance() {
  if (relay_ && !std::exchange(weightsSent_, true)) relay_->sendToGateways();
  if (phase() == Phase::kHeaders && allAgree()) enter(Phase::kStaging);
  bool moved = relay_ && allAgree() && relay_->advance();
  moved = ready_.call(context(), number()) || moved;
  if (relay_ && !relay_->complete()) return moved;
  if (!staged_) return stage();
  if (!nodeAgrees() || !ready_.complete()) return moved;

  // Rows go back before other nodes' headers have come, so that a small batch costs one network hop.
  if (phase() == Phase::kStaging) enter(Phase::kRows);
  moved = returnRows() || moved;
  if (phase() == Phase::kHeaders) return moved;
  if (phase() == Phase::kRows) {
    moved = sumOwnTokens() || moved;
    if (!sumIsFinal_ ||
        std::any_of(returners_.begin(), returners_.end(), [this](auto& each) { return isReturning(each); }))
      return moved;
    tellNode(MessageType::kDone);
    enter(Phase::kDone);
    moved = true;
  }
  moved = done_.call(context(), number()) || moved;
  if (!done_.complete()) return moved;
  abandon();
  finish(std::move(result_));
  return true;
}

void Combine::listBlockers(std::vector<int>& ranks) const {
  if (phase() == Phase::kDone) return done_.listWaiting(ranks);
  if (phase() == Phase::kStaging) {
    if (relay_) relay_->listAwaited(ranks);
    return ready_.listWaiting(ranks);
  }
  if (collector_) collector_->listAwaited(ranks);
  for (const Returner& returner : returners_) {
    if (isReturning(returner)) ranks.push_back(returner.source());
  }
  for (const int rank : distrusted()) ranks.push_back(rank);
}

bool Combine::stage() {
  const float* weights = nullptr;
  if (options_.useDispatchedWeights) weights = route().records.weights.data();
  if (relay_ && exposure_.form == Exposure::kPresummed) weights = relay_->ofRecords();
  staged_ = staging_->advance(weights);
  if (staged_) tellNode(MessageType::kReady);
  return true;
}

bool Combine::returnRows() {
  bool moved = false;
  for (std::size_t i = 0; i < returners_.size(); ++i) {
    if (!isReturning(returners_[i])) continue;
    const std::size_t bytes = returners_[i].pack(context(), weightsOfLeg(i + 1));
    // The source cannot tell garbage from rows, so the check comes between the last read and the send.
    if (bytes == 0 || (!isMasked() && !distrusted().empty())) continue;
    returners_[i].commit(context(), number(), bytes);
    moved = true;
  }
  return moved;
}

bool Combine::sumOwnTokens() {
  if (sumIsFinal_) return false;
  if (collector_ && collector_->isHoarding()) return collector_->hoard();
  if (slots_ == nullptr || result_.maskedRanks.size() != context().maskedRanks.size()) restartSum();
  const bool moved = sumSlice();
  sumIsFinal_ = summed_ == route_.tokens() && distrusted().empty();
  return moved || sumIsFinal_;
}

// Every sum lacks exactly the ranks in the mask that is returned, so a rank masked midway means starting over.
void Combine::restartSum() {
  static const plan::Slot kNoTokens{};
  const plan::Table<plan::Slot>& slots = route().legs.front().slots;
  result_.maskedRanks = context().maskedRanks;
  slots_ = slots.empty() ? &kNoTokens : slots.data();
  if (!result_.maskedRanks.empty() && !slots.empty()) {
    unmaskedSlots_ = slots;
    const auto isMaskedSlot = [this](const plan::Slot& slot) {
      return slot.rank >= 0 && context().masked[slot.rank] != 0;
    };
    std::replace_if(unmaskedSlots_.begin(), unmaskedSlots_.end(), isMaskedSlot, plan::kEmptySlot);
    slots_ = unmaskedSlots_.data();
  }
  if (collector_ && isMasked()) collector_->rewind();
  if (result_.slotValues) std::memset(result_.slotValues->data, 0, slots.size() * sizeof(float));
  summed_ = 0;
}

bool Combine::sumSlice() {
  const std::size_t topk = recipe_.topk;
  const std::size_t terms =
      route().shape.layout == Layout::kExpert ? topk : std::min<std::size_t>(topk, context().topology.ranks());
  const std::size_t tokenBytes = terms * recipe_.rowBytes;
  const std::int64_t begin = summed_;
  std::int64_t end = std::min(route_.tokens(), begin + context().sliceOf(tokenBytes));
  const auto valuesOf = [&](std::int64_t token) {
    return result_.slotValues ? result_.slotValues->row<float>(token) : nullptr;
  };
  const auto partsOf = [&](std::int64_t token) { return collector_ ? &parts_[(token - begin) * topk] : nullptr; };
  if (collector_) {
    parts_.resize((end - begin) * topk);
    std::int64_t token = begin;
    while (token < end && collector_->take(slots_ + token * topk, partsOf(token), valuesOf(token))) ++token;
    end = token;
  }

  const float* weights = weightsOfLeg(0);
  const device::Store store = device::storeFor(route_.tokens() * tokenBytes);
  context().workers.forEach(begin, end, tokenBytes, [&](int worker, std::int64_t first, std::int64_t last) {
    const device::IeeeMode mode;
    for (std::int64_t token = first; token < last; ++token) {
      const plan::Slot* slots = slots_ + token * topk;
      context().summers[worker].total({slots, weights != nullptr ? weights + token * topk : nullptr, partsOf(token)},
                                      options_.biases, token, result_.rows.row(token), store);
      if (result_.slotValues) gatherValues(recipe_, slots, valuesOf(token));
    }
    device::fenceStores();
  });
  if (collector_) collector_->release();
  summed_ = end;
  return end > begin;
}

void Combine::abandon() {
  if (relay_) relay_->abandon();
}

}  // namespace crossdock::exchange
