// Stands in for this folder in a build without CUDA.

#include "exchange/device_queue.hpp"

namespace crossdock {

std::unique_ptr<exchange::DeviceSite> exchange::surveyGpus(const Group& /*group*/, const Settings& /*settings*/,
                                                           const Candidates& /*candidates*/) {
  throw Error(ErrorCode::kUnavailable, cuda::unavailableReason().value());
}

void cuda::recordStream(const Tensor& /*tensor*/, Stream /*stream*/) {}

}  // namespace crossdock
