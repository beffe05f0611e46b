#include "crossdock/exchange.hpp"

#include <fmt/core.h>

#include "exchange/checks.hpp"
#include "exchange/combine.hpp"
#include "exchange/dispatch.hpp"
#include "exchange/engine.hpp"
#include "exchange/shrink.hpp"
#include "exchange/tensors.hpp"

namespace crossdock {
namespace {

using exchange::DeviceQueue;
using exchange::Engine;
using exchange::Operation;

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

/// Makes sure that an asynchronous call's inputs outlive the caller's scope. A failure must reach every rank, so it is
/// kept for the call's header.
class Keeper {
 public:
  Tensor keep(std::string_view name, const Tensor& tensor) {
    try {
      exchange::checkTensor(name, tensor);
      return tensor.owner || tensor.device.isCuda() ? tensor : tensor.clone();
    } catch (const Error& error) {
      refuse({error.code(), error.what()});
      return tensor;
    }
  }
  void keep(std::string_view name, std::optional<Tensor>& tensor) {
    if (tensor) tensor = keep(name, *tensor);
  }
  void refuse(const exchange::Fault& fault) { fault_ = fault_.value_or(fault); }

  template <typename Result>
  Pending<Result> submit(const std::shared_ptr<Engine>& engine, std::unique_ptr<Operation> operation) {
    if (fault_) operation->refuse(*fault_);
    return {engine, engine->submit(std::move(operation))};
  }

 private:
  std::optional<exchange::Fault> fault_;
};

DispatchOptions placed(DispatchOptions options, const Engine& engine) {
  if (!options.placement) options.placement = engine.placement();
  return options;
}

std::unique_ptr<Operation> refusalFor(const std::string& reason) {
  auto refusal = std::make_unique<Operation>(exchange::CallKind::kRefusal, std::nullopt);
  refusal->refuse({ErrorCode::kInvalidArgument, reason});
  return refusal;
}

template <typename Result>
Pending<Result> pending(const std::shared_ptr<Engine>& engine, DeviceQueue::Submitted call) {
  return {engine, std::make_shared<exchange::Call>(std::move(call))};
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
  if (DeviceQueue* gpu = engine().device())
    return std::get<Dispatched>(gpu->dispatch(x, expertIds, placed(options, engine()), false)->wait());
  return std::get<Dispatched>(
      engine().run(std::make_unique<exchange::Dispatch>(x, expertIds, placed(options, engine()))));
}

Dispatched Exchange::dispatch(const Tensor& x, const Route& route, const Cargo& cargo) {
  if (DeviceQueue* gpu = engine().device()) return std::get<Dispatched>(gpu->dispatch(x, route, cargo, false)->wait());
  return std::get<Dispatched>(engine().run(std::make_unique<exchange::Delivery>(x, route, cargo)));
}

Combined Exchange::combine(const Tensor& rows, const Route& route, const CombineOptions& options) {
  if (DeviceQueue* gpu = engine().device())
    return std::get<Combined>(gpu->combine(rows, route, options, false)->wait());
  return std::get<Combined>(engine().run(std::make_unique<exchange::Combine>(rows, route, options)));
}

Pending<Dispatched> Exchange::dispatchAsync(const Tensor& x, const Tensor& expertIds, const DispatchOptions& options) {
  DispatchOptions kept = placed(options, engine());
  if (DeviceQueue* gpu = engine().device())
    return pending<Dispatched>(engine_, gpu->dispatch(x, expertIds, kept, true));
  Keeper keeper;
  Tensor rows = keeper.keep("x", x);
  Tensor ids = keeper.keep("expertIds", expertIds);
  keeper.keep("scales", kept.scales);
  keeper.keep("weights", kept.weights);
  return keeper.submit<Dispatched>(
      engine_, std::make_unique<exchange::Dispatch>(std::move(rows), std::move(ids), std::move(kept)));
}

Pending<Dispatched> Exchange::dispatchAsync(const Tensor& x, const Route& route, const Cargo& cargo) {
  if (DeviceQueue* gpu = engine().device()) return pending<Dispatched>(engine_, gpu->dispatch(x, route, cargo, true));
  Cargo kept = cargo;
  Keeper keeper;
  Tensor rows = keeper.keep("x", x);
  keeper.keep("scales", kept.scales);
  keeper.keep("weights", kept.weights);
  return keeper.submit<Dispatched>(engine_,
                                   std::make_unique<exchange::Delivery>(std::move(rows), route, std::move(kept)));
}

Pending<Combined> Exchange::combineAsync(const Tensor& rows, const Route& route, const CombineOptions& options) {
  if (DeviceQueue* gpu = engine().device()) return pending<Combined>(engine_, gpu->combine(rows, route, options, true));
  CombineOptions kept = options;
  Keeper keeper;
  Tensor input = keeper.keep("rows", rows);
  keeper.keep("weights", kept.weights);
  keeper.keep("rowValues", kept.rowValues);
  for (Tensor& bias : kept.biases) bias = keeper.keep("one of the biases", bias);
  if (kept.out && !kept.out->owner && kept.out->rows > 0) {
    keeper.refuse({ErrorCode::kInvalidArgument,
                   "out has no owner, and the call may outlive it; give it one, or leave out unset"});
  }
  return keeper.submit<Combined>(engine_,
                                 std::make_unique<exchange::Combine>(std::move(input), route, std::move(kept)));
}

void Exchange::barrier() {
  DeviceQueue* gpu = engine().device();
  gpu != nullptr ? gpu->barrier()->wait() : engine().run(std::make_unique<Operation>(exchange::CallKind::kBarrier));
}

void Exchange::synchronize() {
  if (DeviceQueue* gpu = engine().device()) gpu->synchronize();
}

void Exchange::refuse(const std::string& reason) {
  DeviceQueue* gpu = engine().device();
  gpu != nullptr ? gpu->refuse(reason)->wait() : engine().run(refusalFor(reason));
  throw Error(ErrorCode::kProtocol, "a refusal went through");
}

Pending<Dispatched> Exchange::refuseAsync(const std::string& reason) {
  if (DeviceQueue* gpu = engine().device()) return pending<Dispatched>(engine_, gpu->refuse(reason));
  return {engine_, engine().submit(refusalFor(reason))};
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
Device Exchange::device() const { return engine().settings().device; }
cuda::Stream Exchange::commStream() const {
  return engine().device() != nullptr ? engine().device()->commStream() : nullptr;
}
Transport Exchange::transport() const { return engine().transport(); }
Statistics Exchange::statistics() const { return engine().statistics(); }

void Exchange::setProfiling(bool on) { engine().tracer().setProfiling(on); }

bool Exchange::isProfiling() const { return engine().tracer().isProfiling(); }

}  // namespace crossdock
