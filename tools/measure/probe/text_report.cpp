#include <fmt/core.h>

#include <algorithm>

#include "common/text.hpp"
#include "measure/probe/probe.hpp"

namespace crossdock::tools {
namespace {

using Rows = std::vector<std::vector<std::string>>;

/// Longer lists are left to the JSON report.
constexpr std::size_t kMostListed = 8;

void describeTokens(const Tally& tally, Rows& rows) {
  rows.push_back(
      {"dispatch", fmt::format("{} received, {} wrong", counted(tally.rowsReceived, "row"), tally.wrongArrivals)});
  rows.push_back({"combine", fmt::format("{} returned, {} dropped, {} with wrong bits", counted(tally.tokens, "token"),
                                         tally.dropped, tally.wrongBits)});
  rows.push_back(
      {"error", fmt::format("{:.2g} of the worst token's size; the limit is {}", tally.worstError, kTolerance)});
}

}  // namespace

std::string toText(const Workload& workload, const ProbeResult& result) {
  Rows rows{{"job", fmt::format("{} on {}, {} each, {}", counted(result.ranks, "rank"),
                                counted(std::ssize(result.nodeSizes), "node"), counted(workload.tokens, "token"),
                                counted(result.rounds, "round"))},
            {"shape", workload.describeRows()},
            {"device", result.gpus.describe()}};
  describeTokens(result.tally, rows);
  for (const auto& row : describeFabric(result.fabric)) rows.push_back(row);
  rows.push_back({"digest", result.digest()});

  std::string text = '\n' + formatTable(rows) + '\n';
  const std::size_t listed = std::min(result.objections.size(), kMostListed);
  for (std::size_t i = 0; i < listed; ++i) text += fmt::format("- {}\n", result.objections[i].reason);
  if (listed < result.objections.size()) text += fmt::format("- and {} more\n", result.objections.size() - listed);
  return fmt::format("{}{}\n", text, verdictOf(result.verdict()));
}

}  // namespace crossdock::tools
