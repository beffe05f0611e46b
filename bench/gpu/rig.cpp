#include "rig.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <cstring>
#include <memory>
#include <numeric>

#include "common/ranks/gather.hpp"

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

Rig::Rig(const GpuOptions& options, const Group& group, int gpu)
    : smoke_(options.smoke), group_(group), gpu_(cuda::Gpu::at(gpu)), context_(gpu_), current_(stream_) {}

test::Graph Rig::capture(const std::function<void()>& body) const {
  return {stream_, [&] {
            for (int repeat = 0; repeat < repeats(); ++repeat) body();
          }};
}

double Rig::time(const test::Graph& graph) const {
  const Timestamp start = makeTimestamp();
  const Timestamp end = makeTimestamp();
  const auto timeBatch = [&](int replays) {
    graph.launch();  // Lines the ranks up, and keeps the GPU busy while the first timed replay is launched.
    CROSSDOCK_CU(cuEventRecord, start.get(), stream_);
    for (int replay = 0; replay < replays; ++replay) graph.launch();
    CROSSDOCK_CU(cuEventRecord, end.get(), stream_);
    CROSSDOCK_CU(cuEventSynchronize, end.get());
    float milliseconds = 0;
    CROSSDOCK_CU(cuEventElapsedTime, &milliseconds, start.get(), end.get());
    return std::ranges::max(tools::gather(group_, 1e3 * milliseconds / replays));
  };

  const double first = timeBatch(1);
  if (smoke_) return first;
  constexpr double kBatchMicroseconds = 20'000;
  const int replays = static_cast<int>(std::clamp(kBatchMicroseconds / first, 1.0, 20.0));
  std::vector<double> batches(15);
  for (double& batch : batches) batch = timeBatch(replays);
  std::sort(batches.begin(), batches.end());
  return batches[batches.size() / 2] / repeats();
}

double Rig::timeCopy(std::int64_t bytes) const {
  const Tensor from = cuda::empty(device(), DType::kUInt8, 1, bytes / 2);
  const Tensor to = cuda::empty(device(), DType::kUInt8, 1, bytes / 2);
  return time(capture([&] { cuda::copy(from, to); }));
}

std::string Rig::show(double figure, int decimals) const {
  return smoke_ ? "-" : fmt::format("{:.{}f}", figure, decimals);
}

void expectSame(const Tensor& onGpu, const Tensor& onHost, std::string_view what) {
  if (std::memcmp(cuda::copyTo(Device::cpu(), onGpu).data, onHost.data, onHost.rows * onHost.rowBytes()) == 0) return;
  throw Error(ErrorCode::kProtocol, fmt::format("{} gave wrong values", what));
}

RoundTrip::RoundTrip(const Rig& rig, std::int64_t tokens, std::int64_t hidden)
    : rig_(rig),
      exchange_(rig.group(), optionsFor(rig)),
      random_(rig.group().rank),
      onHost_(Tensor::empty(DType::kBF16, tokens, hidden)),
      x_(cuda::empty(rig.device(), DType::kBF16, tokens, hidden)),
      out_(cuda::empty(rig.device(), DType::kBF16, tokens, hidden)),
      rowsTo_(rig.group().size) {
  const Group& group = rig.group();
  const Tensor ids = Tensor::empty(DType::kInt32, tokens, kTopk);
  std::vector<std::int32_t> experts(optionsFor(rig).numExperts);
  std::iota(experts.begin(), experts.end(), 0);
  for (std::int64_t token = 0; token < tokens; ++token) {
    std::shuffle(experts.begin(), experts.end(), random_);
    std::copy_n(experts.begin(), kTopk, ids.row<std::int32_t>(token));
    for (int slot = 0; slot < kTopk; ++slot) ++rowsTo_[experts[slot] / expertsPerRank(group)];
  }
  // Equal weights that add up to 1, so that a token comes back as it was.
  const std::vector<float> weights(tokens * kTopk, 1.0F / kTopk);

  ids_ = cuda::copyTo(rig.device(), ids);
  weights_ = cuda::copyTo(rig.device(), Tensor::view(weights.data(), DType::kFP32, tokens, kTopk));
  drawTokens();
  const std::vector<std::int64_t> matrix = tools::gatherArrays(group, rowsTo_);
  for (int source = 0; source < group.size; ++source) rowsFrom_.push_back(matrix[source * group.size + group.rank]);
}

void RoundTrip::drawTokens() {
  // Either sign, from 0.5 to 2.
  std::generate_n(onHost_.row<std::uint16_t>(0), x_.rows * x_.cols, [&] { return 0x3F00 | (random_() & 0x80FF); });
  cuda::copy(onHost_, x_);
}

Dispatched RoundTrip::dispatch() {
  return exchange_.dispatch(x_, ids_,
                            {.capacity = std::reduce(rowsFrom_.begin(), rowsFrom_.end()), .maxTokens = x_.rows});
}

void RoundTrip::combine(const Dispatched& dispatched) {
  exchange_.combine(dispatched.rows, dispatched.route, {.weights = weights_, .out = out_});
}

void RoundTrip::check() {
  exchange_.synchronize();
  // A copy to or from the host may hold up other threads' launches, so none is made while a kernel waits for those.
  tools::meet(rig_.group());
  for (const Tensor& each : {x_, out_})
    expectSame(each, onHost_, fmt::format("rank {}'s round trip", rig_.group().rank));
  drawTokens();
  tools::meet(rig_.group());
}

double RoundTrip::timeInGraph() {
  // Ranks take turns, since a capture bans some calls on all threads of the process.
  const Group& group = rig_.group();
  for (int turn = 0; turn < group.rank; ++turn) tools::meet(group);
  const test::Graph graph = rig_.capture([&] {
    combine(dispatch());
    std::swap(x_, out_);  // Each result is the next input, so that one wrong value lasts until the check.
  });
  for (int turn = group.rank; turn < group.size; ++turn) tools::meet(group);

  const double microseconds = rig_.time(graph);
  check();
  // Only new tokens show whether a replay reads what an earlier one left.
  graph.launch();
  check();
  return microseconds;
}

}  // namespace crossdock::bench
