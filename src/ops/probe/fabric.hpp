#pragma once

// The proof that tokens took the path between nodes that they were meant to.

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "crossdock/exchange.hpp"
#include "ops/probe/round.hpp"
#include "ops/report.hpp"

namespace crossdock::ops {

/// By how much each node's counters must grow.
inline constexpr std::uint64_t kCounterThreshold = 1 << 20;

struct DeviceGrowth {
  std::string device;
  std::optional<std::uint64_t> bytes;  ///< Nothing if the counters could not be read.
  std::string source;                  ///< The counters, or why they could not be read.
};

struct NodeTraffic {
  std::uint64_t bytesSent = 0;  ///< By the node's ranks' own count.
  std::vector<DeviceGrowth> devices{};

  /// Over the devices that could be read, if any.
  [[nodiscard]] std::optional<std::uint64_t> counterGrowth() const;
};

struct FabricEvidence {
  /// This rank's, except that writes count as emulated if they are on any rank, and every rank's GPU path is named.
  Transport transport{};
  std::vector<NodeTraffic> nodes{};
  bool loopback = false;  ///< The nodes are processes of one machine that talk over `lo`.

  [[nodiscard]] bool tested() const { return nodes.size() > 1; }
  [[nodiscard]] std::uint64_t bytesSent() const;
  [[nodiscard]] std::optional<std::uint64_t> counterGrowth() const;
};

/// A reason not to pass.
struct Objection {
  ExitCode severity;
  std::string reason;
};

/// Watches one rank's NICs from its construction on. All methods are collective.
class TrafficMeter {
 public:
  TrafficMeter(const Group& group, const Exchange& exchange, const ProbeSeams& seams);

  [[nodiscard]] FabricEvidence read() const;

 private:
  [[nodiscard]] std::vector<CounterReading> readOwnCounters() const;

  const Group& group_;
  const Exchange& exchange_;
  const ProbeSeams& seams_;
  std::uint64_t sentBefore_;
  std::vector<CounterReading> before_;
};

/// Whether `provider`, as libfabric names it, is of the family that `wanted` names.
[[nodiscard]] bool providerMatches(const std::string& provider, const std::string& wanted);

[[nodiscard]] std::vector<Objection> judgeCounters(const FabricEvidence& evidence);
[[nodiscard]] std::optional<Objection> judgeProvider(const FabricEvidence& evidence, const std::string& required);

}  // namespace crossdock::ops
