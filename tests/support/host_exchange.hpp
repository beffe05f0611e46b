#pragma once

// Lets one test run on either device. Tests build and check tensors on the host; on a GPU this copies them across.

#include <functional>
#include <memory>

#include "crossdock/exchange.hpp"

namespace crossdock::test {

/// Set by the test program, before its first test.
inline bool testsRunOnGpus = false;

template <typename Result>
struct HostPending {
  std::function<bool()> ready;
  std::function<Result()> wait;
};

/// On the host, an Exchange and no more. On a GPU, its calls take host tensors, whose strides and alignment are kept,
/// wait for the GPU, and return *mirrors*: host copies that keep their originals alive, and stand for them in later
/// calls. Routes stay on the GPU. As an Exchange& it is the real thing.
class HostExchange : public Exchange {
 public:
  HostExchange(const Group& group, const ExchangeOptions& options);
  HostExchange(HostExchange&& other) noexcept;
  HostExchange& operator=(HostExchange&& other) noexcept;
  HostExchange(const HostExchange&) = delete;
  HostExchange& operator=(const HostExchange&) = delete;
  ~HostExchange() = default;

  Dispatched dispatch(const Tensor& x, const Tensor& expertIds, const DispatchOptions& options = {});
  Dispatched dispatch(const Tensor& x, const Route& route, const Cargo& cargo = {});
  Combined combine(const Tensor& rows, const Route& route, const CombineOptions& options = {});
  [[nodiscard]] HostPending<Dispatched> dispatchAsync(const Tensor& x, const Tensor& expertIds,
                                                      const DispatchOptions& options = {});
  [[nodiscard]] HostPending<Dispatched> dispatchAsync(const Tensor& x, const Route& route, const Cargo& cargo = {});
  [[nodiscard]] HostPending<Combined> combineAsync(const Tensor& rows, const Route& route,
                                                   const CombineOptions& options = {});
  [[nodiscard]] HostPending<Dispatched> refuseAsync(const std::string& reason);
  void barrier();

  [[nodiscard]] Tensor empty(DType dtype, std::int64_t rows, std::int64_t cols);
  [[nodiscard]] Tensor emptyLike(const Tensor& tensor);
  [[nodiscard]] Tensor emptyFor(const Route& route, DType dtype, std::int64_t cols);

  [[nodiscard]] bool onGpu() const { return device_.isCuda(); }

 private:
  template <typename Result>
  HostPending<Result> watch(const std::function<Pending<Result>()>& start, std::function<Result(Result)> fetch);

  Device device_;
  std::shared_ptr<Exchange*> self_ = std::make_shared<Exchange*>(this);  ///< For calls that outlive or miss a move.
};

/// These do nothing to a tensor that is no mirror. A call writes its inputs back by itself.
void reread(const Tensor& mirror);
void reread(const Dispatched& mirrors);
void writeBack(const Tensor& mirror);

}  // namespace crossdock::test
