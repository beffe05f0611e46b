#pragma once

// The proof that tokens took the path between nodes that they were meant to. The train-step gate shares it.

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "common/machine/counters.hpp"
#include "common/report.hpp"
#include "crossdock/group.hpp"
#include "crossdock/statistics.hpp"

namespace crossdock::tools {

/// By how much each node's counters must grow.
inline constexpr std::uint64_t kCounterThreshold = 1 << 20;
/// What every node sends, so that healthy counters pass their threshold with room to spare.
inline constexpr std::uint64_t kBytesPerNode = 2 * kCounterThreshold;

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
  /// This rank's, except that writes count as emulated if they are on any rank.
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

/// How one rank reaches other nodes: through an exchange, or through another library.
struct NetworkPath {
  Transport transport;
  std::vector<int> nodeOfRank;
  std::function<std::uint64_t()> bytesSent;  ///< By the rank's own count, so far.
};

/// Watches one rank's NICs from its construction on. All methods are collective.
class TrafficMeter {
 public:
  using ReadCounters = std::function<std::vector<CounterReading>(const std::vector<std::string>& devices)>;

  /// Without `readCounters`, the machine's are read.
  TrafficMeter(const Group& group, NetworkPath path, ReadCounters readCounters = {});

  [[nodiscard]] FabricEvidence read() const;
  /// Likewise, but gives counters that fall short some time to catch up.
  [[nodiscard]] FabricEvidence readSettled() const;

 private:
  [[nodiscard]] std::vector<CounterReading> readOwnCounters() const;

  const Group& group_;
  NetworkPath path_;
  ReadCounters readCounters_;
  std::uint64_t sentBefore_;
  std::vector<CounterReading> before_;
};

/// Whether `provider`, as libfabric names it, is of the family that `wanted` names.
[[nodiscard]] bool providerMatches(const std::string& provider, const std::string& wanted);

[[nodiscard]] std::vector<Objection> judgeCounters(const FabricEvidence& evidence);
[[nodiscard]] std::optional<Objection> judgeProvider(const FabricEvidence& evidence, const std::string& required);
[[nodiscard]] bool anyFails(const std::vector<Objection>& objections);

/// Rows for a report's table.
[[nodiscard]] std::vector<std::vector<std::string>> describeFabric(const FabricEvidence& fabric);

}  // namespace crossdock::tools
