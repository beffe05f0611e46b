#pragma once

// The benchmark's memory floor is a fair one only with the exchange's own kernels and threads.

#include "base/workers.hpp"
#include "cpu/kernels/rows.hpp"

namespace crossdock::hooks {

using base::Workers;
using cpu::copyRow;
using cpu::fenceStores;
using cpu::IeeeMode;
using cpu::Store;
using cpu::sumRows;
using cpu::Term;

}  // namespace crossdock::hooks
