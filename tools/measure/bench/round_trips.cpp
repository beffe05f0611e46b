#include "measure/bench/round_trips.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <chrono>
#include <cstring>
#include <utility>

#include "crossdock/kernels.hpp"
#include "hooks/system.hpp"
#include "measure/workload/devices.hpp"
#include "measure/workload/reference.hpp"
#include "measure/workload/scalars.hpp"

namespace crossdock::tools {
namespace {

using Clock = std::chrono::steady_clock;

float microseconds(Clock::duration duration) { return std::chrono::duration<float, std::micro>(duration).count(); }

std::int64_t bytesOf(const std::optional<Tensor>& tensor) {
  return tensor ? tensor->rows * static_cast<std::int64_t>(tensor->rowBytes()) : 0;
}

/// Faults the pages in, and leaves NaNs that no result can be mistaken for.
void poison(const Tensor& tensor) {
  const Tensor host = tensor.device.isCuda() ? Tensor::empty(tensor.dtype, tensor.rows, tensor.cols) : tensor;
  if (host.rows > 0) std::memset(host.data, 0xff, bytesOf(host));
  if (tensor.device.isCuda()) cuda::copy(host, tensor);
}

TokenRows rowsOn(Device device, const TokenRows& rows) {
  return {placedOn(device, rows.values), placedOn(device, rows.scales)};
}

}  // namespace

BenchData::BenchData(const Workload& shape, const Group& group, Device where)
    : workload(shape),
      rank(group.rank),
      device(where),
      source(shape, group.size),
      rows(rowsOn(device, source.rows(0, rank))),
      out(cuda::empty(device, shape.combineType(), shape.tokens, shape.hidden)) {
  // Enough different tokens that no branch predictor learns their routing.
  constexpr std::int64_t kTokensInAllBatches = 16384;
  const auto count = static_cast<int>(std::clamp<std::int64_t>(kTokensInAllBatches / shape.tokens, 3, 1024));
  batches.reserve(count);
  for (int batch = 0; batch < count; ++batch) {
    const TokenChoices choices = source.choices(batch, rank);
    batches.push_back({placedOn(device, choices.ids), placedOn(device, choices.weights)});
  }
  poison(out);
}

std::int64_t BenchData::liveBytes() const {
  return bytesOf(rows.values) + bytesOf(rows.scales) + bytesOf(batches[0].ids) + bytesOf(batches[0].weights) +
         bytesOf(out);
}

std::int64_t BenchData::minimumNetworkBytes(std::size_t batch, const Exchange& exchange) const {
  const Placement placement = exchange.placement();
  const std::vector<int> nodeOfRank = exchange.nodeOfRank();
  std::vector<std::int64_t> lastVisitor(exchange.nodes(), -1);
  const Tensor ids = placedOn(Device::cpu(), batches[batch].ids);
  std::int64_t crossings = 0;
  for (std::int64_t token = 0; token < workload.tokens; ++token) {
    lastVisitor[nodeOfRank[rank]] = token;
    for (const int expert : std::span(ids.row<std::int32_t>(token), workload.topk)) {
      if (expert >= 0 && std::exchange(lastVisitor[nodeOfRank[placement.rankOf(expert)]], token) != token) ++crossings;
    }
  }
  return crossings * ((bytesOf(rows.values) + bytesOf(rows.scales) + bytesOf(out)) / workload.tokens);
}

std::optional<std::string> BenchData::findWrongToken(std::size_t batch, const Exchange& exchange) const {
  const Reference reference(workload, StandIn::kIdentity, exchange.placement(), exchange.nodeOfRank());
  const TokenRows sent = rowsOn(Device::cpu(), rows);
  const Tensor sums = placedOn(Device::cpu(), out);
  std::vector<float> x(workload.hidden);
  std::vector<std::byte> expected(out.rowBytes());
  for (std::int64_t token = 0; token < workload.tokens; ++token) {
    sent.decode(token, x);
    const Choice choice = source.choiceOf(source.number(static_cast<int>(batch), rank, token));
    encodeRow(out.dtype, reference.combined(x, choice), expected.data());
    if (std::memcmp(expected.data(), sums.row(token), expected.size()) != 0) {
      return fmt::format(
          "token {} of rank {} came back wrong, so the timings are void; run `crossdock probe` with the "
          "same options for details",
          token, rank);
    }
  }
  return std::nullopt;
}

RoundTrips::RoundTrips(const BenchData& data, Exchange& exchange, CombineInput input)
    : data_(data),
      exchange_(exchange),
      isShared_(input == CombineInput::kHeap && !data.device.isCuda()),
      hasOrdinaryExperts_(input == CombineInput::kOrdinary ||
                          (input == CombineInput::kResult && !data.device.isCuda())),
      x_(data.rows.values) {
  exchange.setProfiling(false);
  if (isShared_) {
    x_ = exchange.emptyLike(x_);
    std::memcpy(x_.data, data.rows.values.data, bytesOf(x_));
  }
  if (input != CombineInput::kOrdinary && !data.workload.isScaled()) return;
  std::int64_t most = 0;
  for (std::size_t batch = 0; batch < data.batches.size(); ++batch) {
    const Dispatched got = exchange.dispatch(x_, data.batches[batch].ids, callsFor(batch).dispatch);
    most = std::max(most, got.rows.rows);
    account(batch, got);
  }
  const DType dtype = data.workload.combineType();
  const int hidden = data.workload.hidden;
  poison(expertRows_.emplace(hasOrdinaryExperts_ ? cuda::empty(data.device, dtype, most, hidden)
                                                 : exchange.empty(dtype, most, hidden)));
}

std::vector<Lap> RoundTrips::time(std::size_t count) {
  std::vector<Lap> laps(count);
  for (Lap& lap : laps) {
    if (&lap == &laps.back()) poison(data_.out);  // Or an earlier result could pass for the last.
    lap = timeNext();
  }
  return laps;
}

void RoundTrips::profile(std::size_t count) {
  profiling_ = true;
  static_cast<void>(time(count));
  profiling_ = false;
  exchange_.setProfiling(false);
}

void RoundTrips::lineUp() {
  if (profiling_) exchange_.setProfiling(false);
  exchange_.barrier();
  drain();
  if (profiling_) exchange_.setProfiling(true);
}

Lap RoundTrips::timeNext() {
  const std::size_t batch = (lastBatch_ + 1) % data_.batches.size();
  const Calls calls = callsFor(batch);
  const Tensor& ids = data_.batches[batch].ids;

  lineUp();
  const auto start = Clock::now();
  const Dispatched got = exchange_.dispatch(x_, ids, calls.dispatch);
  drain();
  const auto dispatched = Clock::now();
  Tensor made;
  auto resumed = dispatched;
  if (expertRows_) {
    made = runExperts(got);
    lineUp();
    resumed = Clock::now();
  }
  const Combined result = exchange_.combine(expertRows_ ? made : got.rows, got.route, calls.combine);
  drain();
  const auto combined = Clock::now();

  account(batch, got);
  return {microseconds(dispatched - start), microseconds(combined - resumed)};
}

void RoundTrips::drain() const {
  if (data_.device.isCuda()) exchange_.synchronize();
}

void RoundTrips::runBare(std::size_t batch) {
  const Calls calls = callsFor(batch);
  const Dispatched got = exchange_.dispatch(x_, data_.batches[batch].ids, calls.dispatch);
  const Combined result = exchange_.combine(expertRows_ ? runExperts(got) : got.rows, got.route, calls.combine);
  drain();
  peakPrivateBytes_ = std::max(peakPrivateBytes_, hooks::privateMemory());
  account(batch, got);
}

std::int64_t RoundTrips::expertBytes() const { return bytesOf(expertRows_); }

std::int64_t RoundTrips::sharedInputBytes() const { return isShared_ ? bytesOf(x_) : 0; }

RoundTrips::Calls RoundTrips::callsFor(std::size_t batch) const {
  const Workload& workload = data_.workload;
  Calls calls{{.scales = data_.rows.scales, .layout = workload.layout, .outputs = {.shared = isShared_}},
              {.reduction = workload.reduction, .out = data_.out}};
  if (workload.layout == Layout::kExpert) {
    calls.combine.useDispatchedWeights = workload.reduction.perRank;
    (workload.reduction.perRank ? calls.dispatch.weights : calls.combine.weights) = data_.batches[batch].weights;
  }
  return calls;
}

Tensor RoundTrips::runExperts(const Dispatched& got) const {
  Tensor made = expertRows_.value();
  made.rows = got.rows.rows;
  if (made.device.isCuda()) {
    got.scales ? dequantize({got.rows, *got.scales, Workload::kScaleBlock}, made) : cuda::copy(got.rows, made);
    return made;
  }
  if (!got.scales) {
    if (made.rows > 0) std::memcpy(made.data, got.rows.data, bytesOf(made));
    return made;
  }
  const TokenRows arrived{got.rows, got.scales};
  std::vector<float> values(made.cols);
  for (std::int64_t row = 0; row < made.rows; ++row) {
    arrived.decode(row, values);
    encodeRow(made.dtype, values, made.row(row));
  }
  return made;
}

void RoundTrips::account(std::size_t batch, const Dispatched& got) {
  lastBatch_ = batch;
  ++trips_;
  totalRows_ += got.rows.rows;
  receivedBytes_ =
      std::max(receivedBytes_, bytesOf(got.rows) + bytesOf(got.scales) + bytesOf(got.weights) + bytesOf(got.ids));
}

}  // namespace crossdock::tools
