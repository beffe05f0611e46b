#pragma once

#include <cstdint>
#include <functional>

#include "support/host_exchange.hpp"

namespace crossdock::test {

enum class Scale : std::uint8_t {
  kTiny,  ///< A few narrow rows, as in decoding.
  kSmall,
  kWideRows,     ///< A few rows of over 256 KiB each.
  kManyTokens,   ///< Thousands of narrow rows.
  kLargeBatches  ///< Several megabytes a rank.
};

struct ProgramOptions {
  int calls = 20;
  Scale scale = Scale::kSmall;
  bool masks = true;  ///< Whether some routes are masked. Their results must then have no rank left out.
  /// Gets each sum that has elements before it is checked, so that a test can prove that the check works.
  std::function<void(const Tensor&)> spoil{};
};

/// Makes random calls with random shapes, placements, options and mistakes, and checks each against the reference.
/// Collective; all ranks pass the same arguments. Each rank decides alone where its inputs lie and when it waits.
/// An error that breaks the exchange passes through, once the calls that did finish have been checked.
void runRandomProgram(HostExchange& exchange, std::uint64_t seed, const ProgramOptions& options = {});

}  // namespace crossdock::test
