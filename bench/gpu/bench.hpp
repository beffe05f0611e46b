#pragma once

#include <cstdint>
#include <functional>
#include <string>

#include "crossdock/exchange.hpp"

namespace crossdock::bench {

struct GpuOptions {
  bool smoke = false;  ///< Tiny sizes, and no figures.
  std::string nccl = "libnccl.so.2";
};

/// Each returns Markdown. The first two run on one rank; the last is collective, with a GPU for each rank.
[[nodiscard]] std::string measureBandwidths(const GpuOptions& options);
[[nodiscard]] std::string measureLatency(const GpuOptions& options);
[[nodiscard]] std::string measureAcrossGpus(const GpuOptions& options, const Group& group);

}  // namespace crossdock::bench
