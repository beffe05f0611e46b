#pragma once

// Each collective call in the three forms that it can take: an operation that a waiting caller runs, one that keeps its
// inputs for the background, and a program on a GPU's stream. A request is used once, while its arguments live.

#include <memory>
#include <string>

#include "exchange/device_queue.hpp"

namespace crossdock::api {

using exchange::DeviceQueue;
using OperationPtr = std::unique_ptr<exchange::Operation>;

struct Dispatch {
  const Tensor& x;
  const Tensor& expertIds;
  DispatchOptions options;  ///< With a placement.

  [[nodiscard]] OperationPtr blocking();
  [[nodiscard]] OperationPtr inBackground();
  [[nodiscard]] DeviceQueue::Submitted onStream(DeviceQueue& queue, bool async) const {
    return queue.dispatch(x, expertIds, options, async);
  }
};

struct RepeatedDispatch {
  const Tensor& x;
  const Route& route;
  const Cargo& cargo;

  [[nodiscard]] OperationPtr blocking() const;
  [[nodiscard]] OperationPtr inBackground() const;
  [[nodiscard]] DeviceQueue::Submitted onStream(DeviceQueue& queue, bool async) const {
    return queue.dispatch(x, route, cargo, async);
  }
};

struct Combine {
  const Tensor& rows;
  const Route& route;
  const CombineOptions& options;

  [[nodiscard]] OperationPtr blocking() const;
  [[nodiscard]] OperationPtr inBackground() const;
  [[nodiscard]] DeviceQueue::Submitted onStream(DeviceQueue& queue, bool async) const {
    return queue.combine(rows, route, options, async);
  }
};

struct Barrier {
  [[nodiscard]] static OperationPtr blocking();
  [[nodiscard]] static DeviceQueue::Submitted onStream(DeviceQueue& queue, bool /*async*/) { return queue.barrier(); }
};

struct Refusal {
  const std::string& reason;

  [[nodiscard]] OperationPtr blocking() const;
  [[nodiscard]] OperationPtr inBackground() const { return blocking(); }
  [[nodiscard]] DeviceQueue::Submitted onStream(DeviceQueue& queue, bool /*async*/) const {
    return queue.refuse(reason);
  }
};

}  // namespace crossdock::api
