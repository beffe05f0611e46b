#pragma once

#include <optional>
#include <string>
#include <vector>

#include "common/input/settings.hpp"
#include "common/job/job.hpp"
#include "crossdock/exchange.hpp"

namespace crossdock::tools {

struct JobFlags {
  Flag ranks{}, nodes{}, timeout{}, timeLimit{};
  Flag report{};  ///< The page that rank 0 writes.
};

/// A number that the user or the launcher asked for.
struct Expected {
  int count;
  std::string origin;
};

/// Which processes take part, and for how long.
struct JobPlan {
  static constexpr int kMaxLocalRanks = 512;

  std::optional<Launch> launch{};  ///< Set if this process is a rank of a launcher's job.
  int ranks = 0;
  std::vector<int> simulatedNodes{};  ///< The sizes of the nodes that local ranks act as, if any.
  bool standsInForMachines = false;   ///< Only a variable, not a flag, asked for those nodes.
  std::optional<Expected> nodes{};
  std::optional<Expected> ranksPerNode{};
  int localCpus = 0;  ///< That this process may use.
  double timeoutSeconds = 0;
  double timeLimitSeconds = 0;

  /// The ranks that this command runs on this machine.
  [[nodiscard]] int localRanks() const { return launch ? 1 : ranks; }
  /// A warning if those ranks outnumber the CPUs, and otherwise empty.
  [[nodiscard]] std::string describeCrowding() const;
  [[nodiscard]] ExchangeOptions exchangeOptions(int rank, int experts) const;
  /// Collective. Says how the nodes that joined differ from those that this rank was told of, if they do.
  [[nodiscard]] std::optional<std::string> findWrongNodes(const Group& group, std::vector<int> nodeOfRank) const;
};

/// Like detectLaunch(), but --ranks and --nodes pass over stray variables that do not speak of other processes.
[[nodiscard]] std::optional<Launch> findLaunch(const JobFlags& flags, Settings& settings);

/// Throws kInvalidArgument.
[[nodiscard]] JobPlan planJob(const JobFlags& flags, const std::optional<Launch>& launch, Settings& settings);

/// Collective. Every rank's host name, followed by its `label` if that is not empty.
[[nodiscard]] std::vector<std::string> gatherMachineNames(const Group& group, const std::string& label);

/// The number of ranks on each node.
[[nodiscard]] std::vector<int> nodeSizesOf(const std::vector<int>& nodeOfRank);

}  // namespace crossdock::tools
