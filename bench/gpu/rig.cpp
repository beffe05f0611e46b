#include "rig.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <cstring>
#include <memory>
#include <numeric>
#include <random>

namespace crossdock::bench {
namespace {

using Timestamp = std::unique_ptr<CUevent_st, cuda::Entry<PFN_cuEventDestroy_v4000>>;

Timestamp makeTimestamp() {
  CUevent event = nullptr;
  CROSSDOCK_CU(cuEventCreate, &event, CU_EVENT_DEFAULT);
  return {event, cuda::driver().cuEventDestroy_};
}

int expertsPerRank(const Group& group) { return std::max(128 / group.size, 1); }

ExchangeOptions optionsFor(const Rig& rig) {
  return {.numExperts = expertsPerRank(rig.group()) * rig.group().size, .timeoutSeconds = 60, .device = rig.device()};
}

}  // namespace

Rig::Rig(const GpuOptions& options, const Group& group)
    : smoke_(options.smoke), group_(group), gpu_(cuda::Gpu::at(group.rank)), context_(gpu_), current_(stream_) {}

double Rig::slowestOf(double mine) const {
  std::vector<double> all(group_.size, mine);
  if (group_.size > 1) group_.allGather(&mine, sizeof mine, all.data());
  return *std::max_element(all.begin(), all.end());
}

double Rig::time(const std::function<void()>& enqueue) const {
  const Timestamp start = makeTimestamp();
  const Timestamp end = makeTimestamp();
  const auto timeBatch = [&](int calls) {
    enqueue();  // Lines the ranks up, and keeps the GPU busy while the first timed call is made.
    CROSSDOCK_CU(cuEventRecord, start.get(), stream_);
    for (int call = 0; call < calls; ++call) enqueue();
    CROSSDOCK_CU(cuEventRecord, end.get(), stream_);
    CROSSDOCK_CU(cuEventSynchronize, end.get());
    float milliseconds = 0;
    CROSSDOCK_CU(cuEventElapsedTime, &milliseconds, start.get(), end.get());
    return slowestOf(1e3 * milliseconds / calls);
  };

  const double first = timeBatch(1);
  if (smoke_) return first;
  constexpr double kBatchMicroseconds = 20'000;
  const int calls = static_cast<int>(std::clamp(kBatchMicroseconds / first, 1.0, 200.0));
  std::vector<double> batches(15);
  for (double& batch : batches) batch = timeBatch(calls);
  std::sort(batches.begin(), batches.end());
  return batches[batches.size() / 2];
}

double Rig::timeInGraph(const std::function<void()>& body) const {
  body();
  cuda::synchronize(device());
  const test::Graph graph(stream_, body);
  return time([&] { graph.launch(); });
}

std::string Rig::show(double figure, int decimals) const {
  return smoke_ ? "-" : fmt::format("{:.{}f}", figure, decimals);
}

std::string Rig::verdict(bool met) const { return smoke_ ? "-" : met ? "met" : "**missed**"; }

RoundTrip::RoundTrip(const Rig& rig, std::int64_t tokens, std::int64_t hidden)
    : rig_(rig), exchange_(rig.group(), optionsFor(rig)), selections_(rig.group().size) {
  std::mt19937 random(rig.group().rank);
  const Tensor x = Tensor::empty(DType::kBF16, tokens, hidden);
  // Either sign, from 0.5 to 2.
  std::generate_n(x.row<std::uint16_t>(0), tokens * hidden, [&] { return 0x3F00 | (random() & 0x80FF); });

  const Tensor ids = Tensor::empty(DType::kInt32, tokens, kTopk);
  std::vector<std::int32_t> experts(optionsFor(rig).numExperts);
  std::iota(experts.begin(), experts.end(), 0);
  for (std::int64_t token = 0; token < tokens; ++token) {
    std::shuffle(experts.begin(), experts.end(), random);
    std::copy_n(experts.begin(), kTopk, ids.row<std::int32_t>(token));
    for (int slot = 0; slot < kTopk; ++slot) ++selections_[experts[slot] / expertsPerRank(rig.group())];
  }
  // Equal weights that add up to 1, so that a token comes back as it was.
  const std::vector<float> weights(tokens * kTopk, 1.0F / kTopk);

  x_ = cuda::copyTo(rig.device(), x);
  ids_ = cuda::copyTo(rig.device(), ids);
  weights_ = cuda::copyTo(rig.device(), Tensor::view(weights.data(), DType::kFP32, tokens, kTopk));
  out_ = cuda::empty(rig.device(), DType::kBF16, tokens, hidden);
  const Dispatched first = exchange_.dispatch(x_, ids_);
  capacity_ = first.rows.rows;
  combine(first);
  check();
}

Dispatched RoundTrip::dispatch() { return exchange_.dispatch(x_, ids_, {.capacity = capacity_, .maxTokens = x_.rows}); }

void RoundTrip::combine(const Dispatched& dispatched) {
  exchange_.combine(dispatched.rows, dispatched.route, {.weights = weights_, .out = out_});
}

void RoundTrip::check() const {
  const std::size_t bytes = x_.rows * x_.rowBytes();
  if (std::memcmp(cuda::copyTo(Device::cpu(), x_).data, cuda::copyTo(Device::cpu(), out_).data, bytes) != 0) {
    throw Error(ErrorCode::kProtocol, fmt::format("rank {}: the round trip changed the tokens", rig_.group().rank));
  }
  CROSSDOCK_CU(cuMemsetD8Async, cuda::globalAt(out_.data).address, 0, bytes, rig_.stream());
}

double RoundTrip::timeInGraph() {
  const auto both = [&] { combine(dispatch()); };
  both();
  check();
  const test::Graph graph(rig_.stream(), both);
  const double microseconds = rig_.time([&] { graph.launch(); });
  check();
  return microseconds;
}

}  // namespace crossdock::bench
