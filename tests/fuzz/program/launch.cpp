// What tells the program where and how it runs: flags, launchers' variables, and what its ranks tell each other.

#include <array>
#include <cstring>

#include "common/job/launchers.hpp"
#include "common/job/sockets.hpp"
#include "common/ranks/plan.hpp"
#include "common/variables/variables.hpp"
#include "common/version.hpp"
#include "crossdock/environment.hpp"
#include "fuzz/target.hpp"
#include "measure/launch/outcome.hpp"

namespace crossdock::fuzz {
namespace {

using namespace tools;

/// Form feeds separate a process's variables from those of its ancestors.
void detectLauncher(std::string_view input) {
  job::Lineage lineage;
  for (const std::string& process : piecesOf(input, '\f')) lineage.ancestors.emplace_back(piecesOf(process, '\n'));
  lineage.own = lineage.ancestors.front();
  lineage.ancestors.erase(lineage.ancestors.begin());
  if (const std::optional<Launch> launch = job::detectLaunch(lineage)) {
    check(launch->rank >= 0 && launch->rank < launch->ranks, "the rank has a seat");
    check(launch->expectedNodes.value_or(1) > 0, "the job has nodes");
  }
}

void readHostList(std::string_view input) {
  const std::string host = job::firstSlurmHost(job::Environment({"LIST=" + std::string(input)}), "LIST");
  check(!host.empty() && host.find_first_of("[],") == std::string::npos, "the first host is one name");
}

/// Only the text: nothing is looked up or connected to.
void readHostAndPort(std::string_view input) {
  const job::Address address = job::Address::parse(input, "the input");
  check(!address.host.empty() && address.port > 0 && address.port < 65536, "there is a host and a port");
  const job::Address copy = mustAccept([&] { return job::Address::parse(address.text(), "the copy"); });
  check(copy.host == address.host && copy.port == address.port, "an address round-trips");
}

/// The values of --nodes, --ranks and --timeout, a line each.
void readJobFlags(std::string_view input) {
  const Inputs lines = piecesOf(input, '\n');
  const auto line = [&](std::size_t index) { return index < lines.size() ? Flag(lines[index]) : std::nullopt; };
  Settings settings;
  const JobPlan plan = planJob({.ranks = line(1), .nodes = line(0), .timeout = line(2)}, std::nullopt, settings);
  check(plan.ranks > 0 && plan.ranks <= JobPlan::kMaxLocalRanks, "the ranks can be started");
  check(plan.timeoutSeconds > 0 && plan.timeoutSeconds <= kMaxTimeoutSeconds, "the timeout fits the clock");
}

void readOutcome(std::string_view input) {
  const std::optional<Outcome> outcome = decodeOutcome(input);
  refuseUnless(outcome.has_value());
  check(decodeOutcome(encodeOutcome(outcome.value())).has_value(), "an outcome round-trips");
}

/// Rank 1 of two offers the input, or without one, what rank 0 does. Returns rank 0's offer.
std::string gatherSettings(std::optional<std::string_view> theirs) {
  std::string offered;
  std::uint64_t length = 0;
  const auto allGather = [&](const void* mine, std::size_t bytes, void* all) {
    std::string other(static_cast<const char*>(mine), bytes);
    std::memcpy(all, mine, bytes);
    if (length == 0) {
      std::memcpy(&length, mine, sizeof length);
      const std::uint64_t theirLength = theirs ? theirs->size() : length;
      std::memcpy(other.data(), &theirLength, sizeof theirLength);
    } else {
      offered = other.substr(0, length);
      if (theirs) theirs->copy(other.data(), bytes);
    }
    std::memcpy(static_cast<char*>(all) + bytes, other.data(), bytes);
  };
  requireSameSettings({0, 2, allGather}, {{{"tokens", "8", "--tokens"}, {"dtype", "bf16", "default"}}, {}});
  return offered;
}

void readVersion(std::string_view input) {
  const std::optional<Version> version = Version::parse(input);
  refuseUnless(version.has_value());
  check(Version::parse(version.value().text()) == version, "a version round-trips");
}

void judgeVariables(std::string_view input) {
  VariableValues values;
  for (const std::string& line : piecesOf(input, '\n')) {
    values[line.substr(0, line.find('='))] = line.substr(line.find('=') + 1);
  }
  const std::vector<VariableProblem> problems = checkVariables(values);
  for (const VariableProblem& problem : problems) check(!problem.message.empty(), "a problem is explained");
  refuseUnless(problems.empty());
}

}  // namespace

Targets launchTargets() {
  const Inputs launchers{
      "RANK=3\nWORLD_SIZE=16\nLOCAL_RANK=3\nLOCAL_WORLD_SIZE=8\nGROUP_WORLD_SIZE=2\nMASTER_ADDR=::1\nMASTER_PORT=29500",
      "SLURM_PROCID=1\nSLURM_STEP_ID=0\nSLURM_STEP_NUM_TASKS=4\nSLURM_STEP_NUM_NODES=2\nSLURM_STEP_NODELIST=n[01-02]",
      "OMPI_COMM_WORLD_RANK=0\nOMPI_COMM_WORLD_SIZE=2\nOMPI_COMM_WORLD_LOCAL_SIZE=2\nPMI_RANK=0\nPMI_SIZE=1\nNNODES=1"
      "\fPMI_RANK=0\nPMI_SIZE=1"};
  return {
      {"launchers", 3000, detectLauncher, launchers},
      {"slurm_list", 5000, readHostList, {"n[01-03,07],m5", "rack[1-2]n[01-08]"}},
      {"host_port", 5000, readHostAndPort, {"node-1.example:20000", "[::1]:65535"}},
      {"job_flags", 3000, readJobFlags, {"3,1,2", "8, 8\n16\n2.5s"}},
      {"outcome",
       5000,
       readOutcome,
       {encodeOutcome(Report{ExitCode::kPass, "text", "{}"}),
        encodeOutcome(Error(ErrorCode::kTimeout, "late", {1, 2}, 0))}},
      {"settings",
       3000,
       [](std::string_view input) { gatherSettings(input); },
       {gatherSettings(std::nullopt)},
       ErrorCode::kMismatch},
      {"version", 5000, readVersion, {"2.30.4", "v2.5", "3.3.0g"}},
      {"job_variables",
       100,
       judgeVariables,
       {"CROSSDOCK_PROVIDER=efa\nFI_PROVIDER=efa\nCROSSDOCK_TIMEOUT=30\nNCCL_GIN_TYPE=2\nNCCL_SOCKET_IFNAME=^lo,docker",
        "NCCL_IB_HCA==mlx5_0:1\nNCCL_IB_GID_INDEX=3\nCROSSDOCK_HEAP_LIMIT=8G"}}};
}

}  // namespace crossdock::fuzz
