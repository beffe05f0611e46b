#include "common/ranks/plan.hpp"

#include <fmt/core.h>
#include <sys/utsname.h>

#include <algorithm>
#include <map>
#include <numeric>
#include <sstream>

#include "common/text.hpp"
#include "crossdock/environment.hpp"
#include "hooks/system.hpp"

namespace crossdock::tools {
namespace {

int localCount(const Given& given) { return static_cast<int>(given.integer(1, JobPlan::kMaxLocalRanks)); }

std::vector<int> parseNodes(const std::string& text) {
  std::vector<int> sizes;
  std::istringstream in(text + ',');
  for (std::string size; getline(in, size, ',');) {
    const std::int64_t count = parseInteger(size).value_or(0);
    if (count < 1 || count > JobPlan::kMaxLocalRanks) {
      rejectInput(fmt::format("--nodes is {}; give each node's ranks, from 1 to {}, with commas between, as in 8,8,8",
                              inQuotes(text), JobPlan::kMaxLocalRanks));
    }
    sizes.push_back(static_cast<int>(count));
  }
  return sizes;
}

void simulate(const std::vector<int>& sizes, const std::string& origin, JobPlan& plan, Settings& settings) {
  const auto ranks = std::accumulate(sizes.begin(), sizes.end(), std::int64_t{0});
  if (ranks > JobPlan::kMaxLocalRanks) {
    rejectInput(fmt::format("{} ranks ({}) are more than the {} that can be started here; use a launcher", ranks,
                            origin, JobPlan::kMaxLocalRanks));
  }
  plan.simulatedNodes = sizes;
  plan.ranks = static_cast<int>(ranks);
  settings.values.push_back({"ranks", std::to_string(ranks), origin});
  settings.values.push_back({"nodes", std::to_string(sizes.size()), origin});
}

void planFromFlags(const JobFlags& flags, JobPlan& plan, Settings& settings) {
  if (flags.nodes) {
    simulate(parseNodes(*flags.nodes), "--nodes", plan, settings);
    if (flags.ranks && localCount({*flags.ranks, "--ranks"}) != plan.ranks) {
      rejectInput(fmt::format("--ranks is {}, but --nodes adds up to {}; give only one", *flags.ranks, plan.ranks));
    }
    if (plan.simulatedNodes.size() == 1 && plan.ranks > 1) {
      settings.notes.push_back(fmt::format("--nodes lists sizes, so this is one node of {} ranks", plan.ranks));
    }
  } else if (flags.ranks) {
    plan.ranks = static_cast<int>(settings.addInteger("ranks", {*flags.ranks, "--ranks"}, 1, JobPlan::kMaxLocalRanks));
  }
  for (const char* name : {"NNODES", "NUM_NODES", "GPUS_PER_NODE"}) {
    if (fromVariable(name)) {
      settings.notes.push_back(fmt::format("{} overrides {}", flags.nodes ? "--nodes" : "--ranks", name));
    }
  }
}

void planFromVariables(JobPlan& plan, Settings& settings) {
  const Given size = fromVariable("GPUS_PER_NODE").value_or(Given{"2", "default"});
  const auto alias = fromVariable("NUM_NODES");
  const Given nodes = fromVariable("NNODES").value_or(alias.value_or(Given{"1", "default"}));
  if (alias && localCount(*alias) != localCount(nodes)) {
    rejectInput(fmt::format("NUM_NODES is {} but NNODES is {}; make them equal or unset one", alias->text, nodes.text));
  }
  if (localCount(nodes) == 1) {
    plan.ranks = static_cast<int>(settings.addInteger("ranks", size, 1, JobPlan::kMaxLocalRanks));
    if (nodes.origin != "default") settings.values.push_back({"nodes", "1", nodes.origin});
    return;
  }
  simulate(std::vector<int>(localCount(nodes), localCount(size)), nodes.origin, plan, settings);
  settings.values.push_back({"ranks_per_node", std::to_string(localCount(size)), size.origin});
  plan.nodes = Expected{localCount(nodes), nodes.origin};
  plan.standsInForMachines = true;
}

void planFromLauncher(const Launch& launch, JobPlan& plan, Settings& settings) {
  plan.launch = launch;
  plan.ranks = launch.ranks;
  settings.values.push_back({"ranks", std::to_string(launch.ranks), launch.launcher + ": " + launch.origin});
  if (launch.expectedNodes) {
    plan.nodes = Expected{*launch.expectedNodes, launch.expectedNodesOrigin};
    settings.values.push_back({"nodes", std::to_string(plan.nodes->count), plan.nodes->origin});
  }
  if (const auto size = fromVariable("GPUS_PER_NODE")) {
    const auto count = static_cast<int>(size->integer(1, Placement::kMaxRanks));
    plan.ranksPerNode = Expected{count, size->origin};
    // Nodes may differ in size, so each rank speaks for its own.
    settings.values.push_back({"ranks_per_node", std::to_string(count), size->origin, false});
  }
}

double addSeconds(const char* name, const Given& given, Settings& settings) {
  const double seconds = given.seconds();
  settings.values.push_back({name, fmt::format("{} s", seconds), given.origin, false});
  return seconds;
}

std::vector<int> machineOfRank(const Group& group, const ExchangeOptions& options) {
  const std::string label = options.node.value_or(readText(Variable::kNode).value_or(""));
  std::map<std::string, int> numbers;
  std::vector<int> machines;
  for (const std::string& name : gatherMachineNames(group, label)) {
    machines.push_back(numbers.emplace(name, numbers.size()).first->second);
  }
  return machines;
}

bool hintsAtOtherProcesses() {
  const auto exceeds = [](const char* name, int alone) {
    const auto given = fromVariable(name);
    return given && parseInteger(given->text) > alone;
  };
  return exceeds("RANK", 0) || exceeds("WORLD_SIZE", 1) || exceeds("OMPI_COMM_WORLD_SIZE", 1) ||
         exceeds("PMI_SIZE", 1) || exceeds("SLURM_STEP_NUM_TASKS", 1);
}

}  // namespace

std::optional<Launch> findLaunch(const JobFlags& flags, Settings& settings) {
  try {
    return detectLaunch();
  } catch (const Error&) {
    if ((!flags.ranks && !flags.nodes) || hintsAtOtherProcesses()) throw;
    settings.notes.emplace_back("a launcher's variables are set, but describe no job, and are ignored");
    return std::nullopt;
  }
}

std::string JobPlan::describeCrowding() const {
  if (localCpus == 0 || localRanks() <= localCpus) return "";
  return fmt::format("The ranks take turns on {}, so they also wait for one.", counted(localCpus, "CPU"));
}

ExchangeOptions JobPlan::exchangeOptions(int rank, int experts) const {
  ExchangeOptions options{.numExperts = experts, .timeoutSeconds = timeoutSeconds};
  // Nodes on one machine stay on loopback, unless a fabric is asked for.
  const std::string provider = hooks::lowered(readText(Variable::kProvider).value_or(""));
  if (!launch && provider != "verbs" && !provider.starts_with("efa")) options.iface = "lo";
  for (std::size_t node = 0; node < simulatedNodes.size() && rank >= 0; rank -= simulatedNodes[node++]) {
    options.node = std::to_string(node);
  }
  return options;
}

std::optional<std::string> JobPlan::findWrongNodes(const Group& group, std::vector<int> nodeOfRank) const {
  // Domains split a machine into several nodes, but the variables still count machines.
  const std::vector<int> machines = machineOfRank(group, exchangeOptions(group.rank, 0));
  if (readCount(Variable::kRanksPerDomain)) nodeOfRank = machines;
  const std::vector<int> sizes = nodeSizesOf(nodeOfRank);
  if (nodes && nodes->count != std::ssize(sizes)) {
    return fmt::format("{} asks for {}, but the ranks form {}; start the job on that many, or correct the variable",
                       nodes->origin, counted(nodes->count, "node"), sizes.size());
  }
  if (!launch || !ranksPerNode) return std::nullopt;
  const int node = nodeOfRank[launch->rank];
  if (sizes[node] == ranksPerNode->count) return std::nullopt;
  return fmt::format("{} asks for {}, but node {} has {}; start that many, or correct the variable",
                     ranksPerNode->origin, counted(ranksPerNode->count, "rank"), node, sizes[node]);
}

JobPlan planJob(const JobFlags& flags, const std::optional<Launch>& launch, Settings& settings) {
  JobPlan plan{.localCpus = static_cast<int>(hooks::allowedCpus().size())};
  if (flags.ranks || flags.nodes) {
    if (launch && (launch->ranks > 1 || launch->expectedNodes > 1)) {
      rejectInput(fmt::format(
          "{} starts processes of its own, which would say nothing about the job of {} that this "
          "one belongs to ({}: {}); leave the flag out to join that job",
          flags.nodes ? "--nodes" : "--ranks", counted(launch->ranks, "rank"), launch->launcher, launch->origin));
    }
    planFromFlags(flags, plan, settings);
  } else if (launch) {
    planFromLauncher(*launch, plan, settings);
  } else {
    planFromVariables(plan, settings);
  }
  const auto timeout =
      settings.firstOf({fromFlag("--timeout", flags.timeout), fromVariable(std::string(nameOf(Variable::kTimeout)))});
  const Given usualTimeout{fmt::format("{}", kDefaultTimeoutSeconds), "default"};
  plan.timeoutSeconds = addSeconds("timeout", timeout.value_or(usualTimeout), settings);
  plan.timeLimitSeconds = addSeconds("time_limit", flagOrDefault("--time-limit", flags.timeLimit, "900"), settings);
  return plan;
}

std::vector<std::string> gatherMachineNames(const Group& group, const std::string& label) {
  utsname system{};
  uname(&system);
  return allGatherStrings(group, fmt::format("{}{}{}", system.nodename, label.empty() ? "" : "/", label));
}

std::vector<int> nodeSizesOf(const std::vector<int>& nodeOfRank) {
  std::vector<int> sizes(*std::max_element(nodeOfRank.begin(), nodeOfRank.end()) + 1);
  for (const int node : nodeOfRank) ++sizes[node];
  return sizes;
}

}  // namespace crossdock::tools
