#pragma once

#include <cstdint>

#include "support/host_exchange.hpp"

namespace crossdock::test {

enum class Scale : std::uint8_t {
  kSmall,
  kWideRows,     ///< A few rows of over 256 KiB each.
  kManyTokens,   ///< Thousands of narrow rows.
  kLargeBatches  ///< Several megabytes a rank.
};

struct ProgramOptions {
  int calls = 20;
  Scale scale = Scale::kSmall;
  bool masks = true;  ///< Whether some routes are masked. Their results must then have no rank left out.
};

/// Makes random calls with random shapes, placements, options and mistakes, and checks each against the reference.
/// Collective; all ranks pass the same arguments. Each rank decides alone where its inputs lie and when it waits.
void runRandomProgram(HostExchange& exchange, std::uint64_t seed, const ProgramOptions& options = {});

}  // namespace crossdock::test
