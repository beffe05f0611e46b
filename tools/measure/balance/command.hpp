#pragma once

#include "common/input/settings.hpp"
#include "common/report.hpp"
#include "measure/workload/routing_file.hpp"

namespace crossdock::tools {

struct BalanceFlags {
  Flag file{};
  RowChoice rows{};
  Flag ranks{}, experts{}, maxExpertsPerRank{}, output{};
};

/// Balances each layer of a recording by itself. Throws kInvalidArgument, or kSystem if the output cannot be written.
[[nodiscard]] Report runBalance(const BalanceFlags& flags);

}  // namespace crossdock::tools
