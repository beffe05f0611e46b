#include "crossdock/exchange.hpp"

#include <fmt/core.h>

#include "api/requests.hpp"
#include "exchange/checks.hpp"
#include "exchange/engine.hpp"
#include "exchange/shrink.hpp"
#include "exchange/tensors.hpp"
#include "plan/spare_blocks.hpp"

namespace crossdock {
namespace {

using exchange::DeviceQueue;
using exchange::Engine;

Engine& unforked(Engine& engine) {
  if (engine.forked()) {
    throw Error(
        ErrorCode::kInvalidArgument,
        fmt::format("this process is a forked child of rank {}; only the parent may use its exchange", engine.rank()));
  }
  return engine;
}

/// For calls that are not collective, whose errors no header names the rank in.
template <typename Action>
auto locally(const Engine& engine, std::string_view doing, const Action& action) {
  try {
    return action();
  } catch (const Error& error) {
    throw Error(error.code(), fmt::format("rank {}, {}: {}", engine.rank(), doing, error.what()), {engine.rank()});
  }
}

DispatchOptions placed(DispatchOptions options, const Engine& engine) {
  if (!options.placement) options.placement = engine.placement();
  return options;
}

template <typename Request>
exchange::Outcome run(Engine& engine, Request&& request) {
  DeviceQueue* gpu = engine.device();
  return gpu != nullptr ? request.onStream(*gpu, false)->wait() : engine.run(request.blocking());
}

template <typename Request>
std::shared_ptr<exchange::Call> start(Engine& engine, Request&& request) {
  DeviceQueue* gpu = engine.device();
  return gpu != nullptr ? std::make_shared<exchange::Call>(request.onStream(*gpu, true))
                        : engine.submit(request.inBackground());
}

void dispose(std::shared_ptr<Engine> engine) {
  if (!engine) return;
  if (engine->forked()) {
    // Its threads do not exist here, and its locks may be held for ever.
    static auto* const inherited = new std::vector<std::shared_ptr<Engine>>;
    inherited->push_back(std::move(engine));
  } else {
    engine->close();
  }
}

}  // namespace

template <typename Result>
bool Pending<Result>::ready() const {
  if (engine_->forked()) return true;
  return call_->onStream() != nullptr ? call_->onStream()->ready() : call_->done();
}

template <typename Result>
Result Pending<Result>::wait() const {
  Engine& engine = unforked(*engine_);
  if (call_->onStream() != nullptr) return std::get<Result>(call_->onStream()->wait());
  engine.wait(*call_);
  return std::get<Result>(call_->outcome());
}

template class Pending<Dispatched>;
template class Pending<Combined>;

Exchange::Exchange(const Group& group, const ExchangeOptions& options)
    : engine_(std::make_shared<Engine>(
          exchange::setUp(group, [&] { return exchange::Settings(options, group.rank, group.size); }))) {}

Exchange::Exchange(Exchange&&) noexcept = default;

Exchange& Exchange::operator=(Exchange&& other) noexcept {
  if (this != &other) dispose(std::exchange(engine_, std::move(other.engine_)));
  return *this;
}

Exchange::~Exchange() { dispose(std::move(engine_)); }

Engine& Exchange::engine() const {
  if (!engine_)
    throw Error(ErrorCode::kInvalidArgument, "this exchange was moved from; use the one that it was moved to");
  return unforked(*engine_);
}

Dispatched Exchange::dispatch(const Tensor& x, const Tensor& expertIds, const DispatchOptions& options) {
  return std::get<Dispatched>(run(engine(), api::Dispatch{x, expertIds, placed(options, engine())}));
}

Dispatched Exchange::dispatch(const Tensor& x, const Route& route, const Cargo& cargo) {
  return std::get<Dispatched>(run(engine(), api::RepeatedDispatch{x, route, cargo}));
}

Combined Exchange::combine(const Tensor& rows, const Route& route, const CombineOptions& options) {
  return std::get<Combined>(run(engine(), api::Combine{rows, route, options}));
}

Pending<Dispatched> Exchange::dispatchAsync(const Tensor& x, const Tensor& expertIds, const DispatchOptions& options) {
  return {engine_, start(engine(), api::Dispatch{x, expertIds, placed(options, engine())})};
}

Pending<Dispatched> Exchange::dispatchAsync(const Tensor& x, const Route& route, const Cargo& cargo) {
  return {engine_, start(engine(), api::RepeatedDispatch{x, route, cargo})};
}

Pending<Combined> Exchange::combineAsync(const Tensor& rows, const Route& route, const CombineOptions& options) {
  return {engine_, start(engine(), api::Combine{rows, route, options})};
}

void Exchange::barrier() { run(engine(), api::Barrier{}); }

void Exchange::synchronize() {
  if (DeviceQueue* gpu = engine().device()) gpu->synchronize();
}

void Exchange::refuse(const std::string& reason) {
  run(engine(), api::Refusal{reason});
  throw Error(ErrorCode::kProtocol, "a refusal went through");
}

Pending<Dispatched> Exchange::refuseAsync(const std::string& reason) {
  return {engine_, start(engine(), api::Refusal{reason})};
}

Tensor Exchange::empty(DType dtype, std::int64_t rows, std::int64_t cols) {
  return locally(engine(), "empty", [&] {
    if (DeviceQueue* gpu = engine().device()) return gpu->empty(dtype, rows, cols);
    return exchange::tensorIn(engine().heap().lease(byteSize(dtype, rows, cols)), 0, dtype, rows, cols);
  });
}

Tensor Exchange::emptyLike(const Tensor& tensor) { return empty(tensor.dtype, tensor.rows, tensor.cols); }

Tensor Exchange::emptyFor(const Route& route, DType dtype, std::int64_t cols) {
  return locally(engine(), "emptyFor", [&] {
    const std::int64_t rows = route.rows();
    if (DeviceQueue* gpu = engine().device()) return gpu->empty(dtype, rows, cols);
    return exchange::tensorIn(
        exchange::leaseRows(engine().heap(), dtype, rows, cols, route.tables()->inbound.extent.filled), 0, dtype, rows,
        cols);
  });
}

std::size_t Exchange::trim() {
  plan::spareBlocks.clear();
  return engine().device() != nullptr ? engine().device()->trim() : engine().heap().trim();
}

std::vector<int> Exchange::shrink(const std::optional<std::vector<int>>& survivors) {
  exchange::Shrunk shrunk = exchange::shrink(engine(), survivors);
  shrunk.engine->tracer().setProfiling(isProfiling());
  dispose(std::exchange(engine_, std::move(shrunk.engine)));
  return std::move(shrunk.survivors);
}

void Exchange::mask(const std::vector<int>& ranks) {
  locally(engine(), "mask", [&] {
    for (const int other : ranks) {
      if (other >= 0 && other < size() && other != rank()) continue;
      throw Error(ErrorCode::kInvalidArgument,
                  fmt::format("ranks has {}; give ranks from 0 to {}, other than this one", other, size() - 1));
    }
  });
  if (DeviceQueue* gpu = engine().device()) gpu->awaitCalls();
  engine().mask(ranks);
}

std::vector<int> Exchange::maskedRanks() const { return engine().maskedRanks(); }

void Exchange::setPlacement(const Placement& placement) {
  locally(engine(), "setPlacement", [&] { exchange::checkPlacement(placement, size()); });
  engine().setPlacement(placement);
}

void Exchange::setTimeout(double seconds) {
  locally(engine(), "setTimeout", [&] { exchange::checkTimeout(seconds); });
  engine().setTimeout(seconds);
}

int Exchange::rank() const { return engine().rank(); }
int Exchange::size() const { return engine().topology().ranks(); }
Placement Exchange::placement() const { return engine().placement(); }
double Exchange::timeoutSeconds() const { return engine().timeoutSeconds(); }
int Exchange::threads() const { return engine().threads(); }
int Exchange::nodes() const { return engine().topology().nodes(); }
std::vector<int> Exchange::nodeOfRank() const { return engine().topology().nodeOfRank(); }
Device Exchange::device() const { return engine().tensorsDevice(); }
cuda::Stream Exchange::commStream() const {
  return engine().device() != nullptr ? engine().device()->commStream() : nullptr;
}
Transport Exchange::transport() const { return engine().transport(); }
Statistics Exchange::statistics() const { return engine().statistics(); }

void Exchange::setProfiling(bool on) { engine().tracer().setProfiling(on); }

bool Exchange::isProfiling() const { return engine().tracer().isProfiling(); }

}  // namespace crossdock
