#pragma once

#include <optional>
#include <string>
#include <vector>

#include "exchange/inquiry.hpp"
#include "exchange/operation.hpp"
#include "exchange/watch.hpp"

namespace crossdock::exchange {

/// Decides when a call cannot go on, and who is to blame. It then throws the cause or, in a masked call, masks them.
/// Call its methods right after Watch::look.
class Supervisor {
 public:
  using Time = Watch::Time;

  Supervisor(Context& context, Watch& watch) : context_(context), watch_(watch) {}

  /// Before a call sends anything.
  void admit(const Operation& operation, Time now);
  /// Masks `ranks` from `call` on, which has not begun.
  void maskOnRequest(std::vector<int> ranks, std::uint64_t call);
  /// Restarts the deadline.
  void noteProgress(Time now) {
    progressAt_ = now;
    extensions_ = 0;
    inquiry_.reset();
  }
  /// Throws if another rank has said that this call is over.
  void heedNotices(const Operation& operation) const;
  /// For a call whose last step got nowhere.
  void review(const Operation& operation, Time now, base::Clock::duration timeout);
  [[nodiscard]] Time lastMaskingAt() const { return lastMaskingAt_; }

 private:
  bool reviewDepartures(const Operation& operation, Time now);
  void openInquiry(Time now, base::Clock::duration timeout);
  void judge(const Operation& operation, Time now, base::Clock::duration timeout);
  [[nodiscard]] std::string describeLateness(const Inquiry::Findings& findings) const;
  void blame(const Operation& operation, ErrorCode code, std::vector<int> culprits, const std::string& finding);
  void cutOff(const std::vector<int>& ranks, std::uint64_t call, const Error& cause);

  Context& context_;
  Watch& watch_;
  std::vector<int> awaited_;
  Time progressAt_;
  Time pulseAt_;
  Time proddedAt_;
  int extensions_ = 0;
  std::optional<Inquiry> inquiry_;
  bool inquiryIsEarly_ = false;  // Opened by a failed write, not by the deadline.
  std::optional<Error> firstMasking_;
  Time lastMaskingAt_ = Time::min();
};

}  // namespace crossdock::exchange
