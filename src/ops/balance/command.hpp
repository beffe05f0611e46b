#pragma once

#include "ops/input/settings.hpp"
#include "ops/report.hpp"
#include "ops/workload/routing_file.hpp"

namespace crossdock::ops {

struct BalanceFlags {
  Flag file{};
  RowChoice rows{};
  Flag ranks{}, experts{}, maxExpertsPerRank{}, output{};
};

/// Balances each layer of a recording by itself. Throws kInvalidArgument, or kSystem if the output cannot be written.
[[nodiscard]] Report runBalance(const BalanceFlags& flags);

}  // namespace crossdock::ops
