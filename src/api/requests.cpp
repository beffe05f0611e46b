#include "api/requests.hpp"

#include "exchange/checks.hpp"
#include "exchange/combine.hpp"
#include "exchange/dispatch.hpp"

namespace crossdock::api {
namespace {

/// Makes sure that an asynchronous call's inputs outlive the caller's scope. A failure must reach every rank, so it is
/// kept for the call's header.
class KeptInputs {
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

  [[nodiscard]] OperationPtr judged(OperationPtr operation) const {
    if (fault_) operation->refuse(*fault_);
    return operation;
  }

 private:
  std::optional<exchange::Fault> fault_;
};

}  // namespace

OperationPtr Dispatch::blocking() { return std::make_unique<exchange::Dispatch>(x, expertIds, std::move(options)); }

OperationPtr Dispatch::inBackground() {
  KeptInputs inputs;
  Tensor rows = inputs.keep("x", x);
  Tensor ids = inputs.keep("expertIds", expertIds);
  inputs.keep("scales", options.scales);
  inputs.keep("weights", options.weights);
  return inputs.judged(std::make_unique<exchange::Dispatch>(std::move(rows), std::move(ids), std::move(options)));
}

OperationPtr RepeatedDispatch::blocking() const { return std::make_unique<exchange::Delivery>(x, route, cargo); }

OperationPtr RepeatedDispatch::inBackground() const {
  Cargo kept = cargo;
  KeptInputs inputs;
  Tensor rows = inputs.keep("x", x);
  inputs.keep("scales", kept.scales);
  inputs.keep("weights", kept.weights);
  return inputs.judged(std::make_unique<exchange::Delivery>(std::move(rows), route, std::move(kept)));
}

OperationPtr Combine::blocking() const { return std::make_unique<exchange::Combine>(rows, route, options); }

OperationPtr Combine::inBackground() const {
  CombineOptions kept = options;
  KeptInputs inputs;
  Tensor input = inputs.keep("rows", rows);
  inputs.keep("weights", kept.weights);
  inputs.keep("rowValues", kept.rowValues);
  for (Tensor& bias : kept.biases) bias = inputs.keep("one of the biases", bias);
  if (kept.out && !kept.out->owner && kept.out->rows > 0) {
    inputs.refuse({ErrorCode::kInvalidArgument,
                   "out has no owner, and the call may outlive it; give it one, or leave out unset"});
  }
  return inputs.judged(std::make_unique<exchange::Combine>(std::move(input), route, std::move(kept)));
}

OperationPtr Barrier::blocking() { return std::make_unique<exchange::Operation>(exchange::CallKind::kBarrier); }

OperationPtr Refusal::blocking() const {
  auto refusal = std::make_unique<exchange::Operation>(exchange::CallKind::kRefusal, std::nullopt);
  refusal->refuse({ErrorCode::kInvalidArgument, reason});
  return refusal;
}

}  // namespace crossdock::api
