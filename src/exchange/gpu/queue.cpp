#include "exchange/gpu/queue.hpp"

#include <fmt/core.h>

#include <algorithm>

#include "exchange/gpu/combine_program.hpp"
#include "exchange/gpu/delivery_program.hpp"

namespace crossdock {

void cuda::recordStream(const Tensor& tensor, Stream stream) {
  if (tensor.device.isCuda()) gpu::Heap::shareByAddress(globalAt(tensor.data), stream);
}

namespace exchange {
namespace {

using gpu::Timeline;

/// Long enough that neither a slow step nor the gap between a warm-up and its capture costs the heap its memory.
constexpr std::chrono::seconds kIdleTime{5};

std::vector<const Tensor*> inputsOf(bool async, std::vector<const Tensor*> required,
                                    std::initializer_list<const std::optional<Tensor>*> optional) {
  if (!async) return {};
  for (const std::optional<Tensor>* tensor : optional) {
    if (*tensor) required.push_back(&**tensor);
  }
  return required;
}

}  // namespace

class GpuQueue::Handle final : public StreamCall {
 public:
  Handle(GpuQueue& queue, std::shared_ptr<Enqueued> call) : queue_(queue), call_(std::move(call)) {}

  bool ready() override {
    const gpu::Visit visit(queue_.gpu_);
    return call_->capture || (call_->program->ended && call_->end.value().hasPassed());
  }

  Outcome wait() override {
    const gpu::Visit visit(queue_.gpu_);
    Program& program = *call_->program;
    // Peers have yet to map new memory. Left to go on, the caller might hold the driver up until its stream has passed
    // this call, as loading a kernel does, while the stream waits for the driver to map theirs.
    const Program::Needs needs =
        std::max(program.needs(), call_->afterGrowth ? Program::Needs::kGrants : Program::Needs::kNothing);
    if (needs != Program::Needs::kNothing) {
      queue_.await([&] { return program.ended || (needs == Program::Needs::kGrants && program.granted); }, call_.get());
    }
    Leavings leavings;
    const Lock lock(queue_.mutex_);
    if (program.ended && program.error) {
      // If every rank gets the error from the call itself, all are in step already.
      const auto failure = queue_.closed_ ? std::nullopt : queue_.proxy_->failure();
      if (failure && failure->index == program.index && failure->attended) queue_.proxy_->forgive();
      queue_.raisedBreak_ = queue_.raisedBreak_ || program.error->breaksExchange();
      throw Error(*program.error);
    }

    const cuda::Stream current = cuda::currentStream();
    if (current != call_->stream) call_->end.value().precede(current);
    queue_.joined_ = {current, call_->capture, Timeline::endOf(program.index)};
    if (call_->capture) {
      leavings.swap(call_->inputs);
    } else if (const auto last = queue_.lastClaimed_.lock(); !last || last->program->index < program.index) {
      queue_.lastClaimed_ = call_;
      leavings.push_back(last);
    }
    if (!outcome_) outcome_ = program.claim(current);
    return *outcome_;
  }

 private:
  GpuQueue& queue_;
  std::shared_ptr<Enqueued> call_;
  std::optional<Outcome> outcome_;
};

GpuQueue::GpuQueue(Engine& engine, std::unique_ptr<Station> station, const Settings& settings)
    : engine_(engine),
      gpu_(station->gpu),
      interrupted_(settings.interrupted),
      idleHeap_(settings.idleHeap),
      crowded_(engine.isCrowded()),
      station_(std::move(station)) {
  const gpu::Visit visit(gpu_);
  commStream_.emplace(gpu_);
  proxy_.emplace(engine_, *station_);
  station_->keeper.emplace(gpu_, *station_->peers, [this] { tidy(); });
}

DeviceQueue::Submitted GpuQueue::dispatch(const Tensor& x, const Tensor& expertIds, const DispatchOptions& options,
                                          bool async) {
  return submit(CallKind::kDispatch, options.masked,
                inputsOf(async, {&x, &expertIds}, {&options.scales, &options.weights}),
                [&](Recorder& recorder) { return std::make_unique<DeliveryProgram>(recorder, x, expertIds, options); });
}

DeviceQueue::Submitted GpuQueue::dispatch(const Tensor& x, const Route& route, const Cargo& cargo, bool async) {
  return submit(CallKind::kRepeatedDispatch, maskingOf(route), inputsOf(async, {&x}, {&cargo.scales, &cargo.weights}),
                [&](Recorder& recorder) { return std::make_unique<DeliveryProgram>(recorder, x, route, cargo); });
}

DeviceQueue::Submitted GpuQueue::combine(const Tensor& rows, const Route& route, const CombineOptions& options,
                                         bool async) {
  std::vector<const Tensor*> required{&rows};
  for (const Tensor& bias : options.biases) required.push_back(&bias);
  return submit(CallKind::kCombine, maskingOf(route),
                inputsOf(async, std::move(required), {&options.weights, &options.rowValues, &options.out}),
                [&](Recorder& recorder) { return std::make_unique<CombineProgram>(recorder, rows, route, options); });
}

DeviceQueue::Submitted GpuQueue::barrier() {
  return submit(CallKind::kBarrier, false, {},
                [](Recorder&) { return std::make_unique<Meeting>(CallKind::kBarrier, false, std::nullopt); });
}

DeviceQueue::Submitted GpuQueue::refuse(const std::string& reason) {
  return submit(CallKind::kRefusal, std::nullopt, {},
                [&](Recorder&) -> std::unique_ptr<Program> { throw Error(ErrorCode::kInvalidArgument, reason); });
}

DeviceQueue::Submitted GpuQueue::submit(CallKind kind, std::optional<bool> masked,
                                        const std::vector<const Tensor*>& inputs, const Make& make) {
  const gpu::Visit visit(gpu_);
  Leavings leavings;
  const auto call = std::make_shared<Enqueued>();
  const Lock lock(mutex_);
  raiseFailure();
  reap(leavings);

  // Nothing keeps borrowed memory as it is, except the order of the stream that it is used on.
  const auto isKept = [](const Tensor* tensor) { return tensor->owner || tensor->rows == 0; };
  const bool aside = !inputs.empty() && std::all_of(inputs.begin(), inputs.end(), isKept);
  for (const Tensor* tensor : inputs) call->inputs.push_back(tensor->owner);
  const cuda::Stream current = cuda::currentStream();
  const cuda::Event after = inputs.empty() ? nullptr : cuda::awaitedEvent();
  const bool followsCurrent = !aside || after == nullptr;
  call->stream = aside ? commStream() : current;
  call->capture = cuda::captureOf(current);
  call->id = proxy_->freshId();
  if (after != nullptr) CROSSDOCK_CU(cuStreamWaitEvent, call->stream, after, 0);
  order(*call, followsCurrent);

  const std::uint64_t index = calls_++;
  station_->timeline->enqueued = Timeline::endOf(index);
  if (call->capture) station_->timeline->capture = *call->capture;
  const gpu::Precedence precedence{Timeline::beginOf(index), followsCurrent ? std::optional(current) : std::nullopt,
                                   call->capture.has_value(), call->stream};
  station_->heap->observe(precedence);
  if (!call->capture) station_->heap->markAfterCaptures();
  Recorder recorder(*station_, engine_.context(), maps_, call->stream, precedence, call->id);
  try {
    try {
      call->program = make(recorder);
    } catch (const Error& error) {
      // A capture runs nothing, so there is no call in which to tell the other ranks.
      if (call->capture || error.breaksExchange()) throw;
      call->program = std::make_unique<Meeting>(kind, masked, Fault{error.code(), error.what()});
    }
    call->program->index = index;
    call->program->captured = call->capture.has_value();
    call->program->attended = inputs.empty() && call->program->needs() != Program::Needs::kNothing;
    call->afterGrowth = !call->capture && hasGrown();
    call->capture ? captured_.push_back(call) : eager_.push_back(call);
    proxy_->admit(call->id, *call->program);
    call->program->enqueue(recorder);
    call->end.emplace(gpu_, call->stream);
  } catch (const Error& error) {
    const Error named(error.code(), fmt::format("rank {}, {}: {}", engine_.rank(), nameOf(kind), error.what()),
                      {engine_.rank()});
    if (!call->capture) {
      engine_.interrupt(error);
      proxy_->fail({named, index});
    }
    throw Error(named);
  }
  return std::make_unique<Handle>(*this, call);
}

// A capture cannot wait for what lies outside it. Whoever launches a graph orders it with the exchange's other calls.
void GpuQueue::order(Enqueued& call, bool followsCurrent) {
  const cuda::Stream current = cuda::currentStream();
  if (followsCurrent && call.stream != current) gpu::Event(gpu_, current).precede(call.stream);
  const Enqueued* previous = nullptr;
  if (!call.capture && !eager_.empty()) previous = eager_.back().get();
  if (call.capture && !captured_.empty() && captured_.back()->capture == call.capture)
    previous = captured_.back().get();
  if (previous != nullptr && previous->end) previous->end->precede(call.stream);
}

void GpuQueue::reap(Leavings& leavings) {
  while (!eager_.empty() && eager_.front()->program->ended && eager_.front()->end && eager_.front()->end->hasPassed()) {
    Enqueued& call = *eager_.front();
    proxy_->dismiss(call.id);
    std::move(call.inputs.begin(), call.inputs.end(), std::back_inserter(leavings));
    leavings.push_back(std::move(eager_.front()));
    eager_.pop_front();
  }
  if (eager_.empty()) station_->timeline->reached = station_->timeline->enqueued.load();
}

bool GpuQueue::hasGrown() {
  std::size_t committed = 0;
  for (const gpu::Heap* heap : station_->heaps()) committed += heap->usage().committed;
  return std::exchange(committed_, committed) < committed && engine_.topology().ranks() > 1;
}

void GpuQueue::raiseFailure() {
  const auto failure = proxy_->failure();
  if (!failure) return;
  const Error& error = failure->error;
  std::string text = error.what();
  if (!error.breaksExchange()) {
    text += " (this is from an earlier call; to go on, call synchronize() on every rank)";
  } else if (std::exchange(raisedBreak_, true)) {
    text.insert(0, "the exchange is broken until shrink() or a rebuild: ");
  }
  throw Error(error.code(), text, error.ranks(), error.reporter());
}

void GpuQueue::await(const std::function<bool()>& done, const Enqueued* call) {
  const Backoff backoff(crowded_);
  for (auto polledAt = base::Clock::now(); !done(); backoff.pause()) {
    if (base::Clock::now() - polledAt < Runner::kTick) continue;
    polledAt = base::Clock::now();
    // If a kernel, anyone's, has failed, the stream will never ring. Asking about it throws.
    if (call != nullptr && call->end) static_cast<void>(call->end->hasPassed());
    if (!isInterrupted(interrupted_)) continue;
    engine_.interrupt(Error(ErrorCode::kInterrupted, "it was interrupted"));
    const Error error(ErrorCode::kInterrupted, fmt::format("rank {}: it was interrupted", engine_.rank()),
                      {engine_.rank()}, engine_.rank());
    // The call itself, if it is running, soon ends in an error that says more.
    for (int i = 0; i < 200 && !proxy_->isIdle(); ++i) std::this_thread::sleep_for(std::chrono::milliseconds(1));
    if (done()) return;
    throw Error(error);
  }
}

std::shared_ptr<GpuQueue::Enqueued> GpuQueue::lastEager() {
  const Lock lock(mutex_);
  return eager_.empty() ? nullptr : eager_.back();
}

void GpuQueue::awaitCalls() {
  const gpu::Visit visit(gpu_);
  const auto last = lastEager();
  if (last && last->end) await([&] { return last->program->ended && last->end->hasPassed(); }, last.get());
}

void GpuQueue::synchronize() {
  const gpu::Visit visit(gpu_);
  const cuda::Stream current = cuda::currentStream();
  if (cuda::captureOf(current)) {
    throw Error(
        ErrorCode::kInvalidArgument,
        fmt::format("rank {}, synchronize: the current stream is being captured; call this afterwards", engine_.rank()),
        {engine_.rank()});
  }
  awaitCalls();
  await([&] { return gpu::isIdle(current) && proxy_->isIdle(); }, nullptr);
  Leavings leavings;
  const Lock lock(mutex_);
  reap(leavings);
  const auto failure = proxy_->failure();
  if (failure && failure->error.breaksExchange()) raiseFailure();
  proxy_->forgive();
  if (failure) throw Error(failure->error);
}

Tensor GpuQueue::empty(DType dtype, std::int64_t rows, std::int64_t cols) {
  const gpu::Visit visit(gpu_);
  const cuda::Stream current = cuda::currentStream();
  const auto capture = cuda::captureOf(current);
  Leavings leavings;
  const Lock lock(mutex_);
  reap(leavings);
  if (capture) station_->timeline->capture = *capture;
  const std::uint64_t moment = joined_.stream == current && joined_.capture == capture ? joined_.moment : 0;
  const auto lease =
      station_->heap->lease(byteSize(dtype, rows, cols), {moment, current, capture.has_value(), current});
  lease->shareWith(current);
  return tensorAt(lease->data(), Device::cuda(gpu_.index()), dtype, rows, cols, lease);
}

std::size_t GpuQueue::trim() {
  const gpu::Visit visit(gpu_);
  {
    Leavings leavings;
    const Lock lock(mutex_);
    reap(leavings);
  }
  station_->heap->markAfterCaptures();
  if (station_->transit) station_->transit->trim();
  return station_->heap->trim();
}

// Freeing memory may wait for the GPU, and a stream may be waiting for the keeper, so it is done only between calls.
void GpuQueue::tidy() {
  std::vector<gpu::Heap*> heaps = station_->heaps();
  {
    Leavings leavings;
    const Lock lock(mutex_, std::try_to_lock);
    if (!lock || (!eager_.empty() && !eager_.back()->program->ended)) return;
    reap(leavings);
    if (!eager_.empty() || !proxy_->isIdle()) return;
    // Freeing pinned memory always waits, and a replay that has yet to ring cannot be seen from here.
    if (!captured_.empty()) heaps = {station_->heap.get()};
  }
  station_->peers->unmapWithdrawn();
  for (gpu::Heap* heap : heaps) heap->trim(idleHeap_, kIdleTime);
}

std::vector<std::pair<int, std::string>> GpuQueue::takeOutgoing() {
  std::vector<std::pair<int, std::string>> messages;
  for (const auto& [rank, letter] : station_->peers->takeCarried())
    messages.emplace_back(rank, base::Encoder().put(letter).text());
  return messages;
}

void GpuQueue::receive(int sender, base::Decoder& in) {
  auto letter = in.get<gpu::Letter>();
  letter.sender = sender;
  station_->peers->receiveCarried(letter);
  station_->keeper->wake();
}

void GpuQueue::awaitClaimedCalls() noexcept {
  gpu::cleanUp(gpu_, {}, [this] {
    Lock lock(mutex_);
    const auto last = lastClaimed_.lock();
    const bool hasGraphs = !captured_.empty();
    lock.unlock();
    // Each of these calls has a deadline of its own. A replay may be queued on any stream.
    if (last && last->end) last->end->synchronize();
    if (hasGraphs) CROSSDOCK_CU(cuCtxSynchronize);
    for (const Backoff backoff(crowded_); last && last->end && !last->program->ended;) backoff.pause();
  });
}

void GpuQueue::close() noexcept {
  if (!station_) return;
  gpu::cleanUp(gpu_, {}, [this] {
    if (const auto last = lastEager(); last && last->end) last->end->synchronize();
    const auto deadline = base::Clock::now() + std::chrono::seconds(10);
    for (const Backoff backoff(true); !proxy_->isIdle() && base::Clock::now() < deadline;) backoff.pause();
  });
  {
    const Lock lock(mutex_);
    closed_ = true;
  }
  // The keeper looks at the proxy, which needs the keeper only in a call.
  station_->keeper.reset();
  proxy_.reset();
  for (const auto& call : eager_) {
    call->inputs.clear();
    if (call->program->ended) continue;
    call->program->error = Error(ErrorCode::kSystem, "the GPU failed before the call could run");
    call->program->ended = true;
  }
  eager_.clear();
  captured_.clear();
  maps_.clear();
  station_->abandoned.clear();
  for (gpu::Heap* heap : station_->heaps()) gpu::cleanUp(gpu_, {}, [&] { heap->close(); });
  station_.reset();
}

}  // namespace exchange
}  // namespace crossdock
