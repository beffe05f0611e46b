#pragma once

#include <vector>

#include "core/fixture.hpp"

namespace crossdock::test {

struct Moment {
  CallKind kind;
  Phase phase;
};
std::ostream& operator<<(std::ostream& out, const Moment& moment);

/// Every phase of a dispatch and of a combine.
[[nodiscard]] std::vector<Moment> everyMoment();

/// Does a round trip, with `fault` at `moment`, or afterwards if the calls skip that phase.
void faultAt(Tripwire& tripwire, const Moment& moment, RoundTrip& trip, const Action& fault);

/// The error that ends a run of checked round trips. A rank that had all it needed may finish the call in which
/// another was lost, so the first may succeed.
Error firstErrorOf(RoundTrip& trip);

/// A copy of a tensor with an unreadable page in its middle. The rank freezes on touching that page, and goes on as if
/// nothing had happened when it is resumed. One per process.
class Trap {
 public:
  Trap(Rank& rank, const Tensor& contents);
  Trap(const Trap&) = delete;
  Trap& operator=(const Trap&) = delete;
  ~Trap();

  [[nodiscard]] const Tensor& tensor() const { return tensor_; }

 private:
  Tensor tensor_;
};

/// Checks the result of a masked dispatch of `batch`, and returns the round trip that it amounts to: a masked rank has
/// sent either no tokens or zeros.
RoundTrip checkMaskedDispatch(Exchange& exchange, Batch batch, const DispatchOptions& options, const Dispatched& got);
/// A checked round trip whose `options` are masked.
Combined maskedRoundTrip(Exchange& exchange, const Batch& batch, DispatchOptions options,
                         const Reduction& reduction = Reduction::exact());

}  // namespace crossdock::test
