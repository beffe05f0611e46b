// Whether a job that starts from this process gets the settings that were meant for it.

#include "common/job/launchers.hpp"

#include "inspect/doctor/check.hpp"

namespace crossdock::tools::doctor {
namespace {

void checkProfile(const Evidence& evidence, Result& result) {
  if (!evidence.profile) {
    if (evidence.machine.activePorts() == 0 || !evidence.value("CROSSDOCK_PROVIDER").empty())
      return result.skip("no --profile");
    return result.find(Severity::kNote,
                       "CROSSDOCK_PROVIDER is unset, so Crossdock would fall back to TCP if RDMA failed",
                       "start the job with `crossdock run --profile`, or set the variable");
  }
  const std::string& name = evidence.profile->name;
  std::vector<std::string> lacking;
  for (const std::string& variable : evidence.resolved.managed) {
    const Given* wanted = findVariable(evidence.resolved.environment, variable);
    const Given* here = findVariable(evidence.inherited, variable);
    if (wanted != nullptr && (here == nullptr || here->text != wanted->text)) lacking.push_back(variable);
  }
  const auto managed = std::ssize(evidence.resolved.managed);
  result.state(fmt::format("{}: {} of {} in place", name, managed - std::ssize(lacking), counted(managed, "variable")));
  for (const std::string& note : evidence.resolved.notes) result.state(note);
  if (lacking.empty()) return;
  constexpr std::size_t kMostNamed = 2;
  for (const std::string& variable : lacking) result.state(variable + " is not in place; the other checks assume it");
  const std::string more = lacking.size() > kMostNamed ? fmt::format(" and {} more", lacking.size() - kMostNamed) : "";
  lacking.resize(std::min(lacking.size(), kMostNamed));
  result.find(Severity::kWarning,
              fmt::format("this process lacks the profile's {}{}; a job started here gets silent defaults",
                          joined(lacking, ", "), more),
              fmt::format("start it with `crossdock run --profile {} --`, or put the variables in the pod's own env: "
                          "exports do not pass through kubectl exec",
                          name));
}

void checkDeterminism(const Evidence& evidence, Result& result) {
  if (!evidence.flags.deterministic) return result.skip("no --deterministic");
  result.state(fmt::format("version {} of the rules; `crossdock layout --deterministic` checks the recipe",
                           kDeterminismVersion));
  for (const Violation& violation : variableViolations(evidence.environment)) {
    result.find(Severity::kError, fmt::format("{} is refused: {}", evidence.show(violation.name), violation.reason),
                fmt::format("set {}={}; accepted: {}", violation.name, violation.repair, violation.accepted));
  }
  std::vector<std::string> missing;
  for (const auto& [name, given] : missingDefaults(evidence.environment))
    missing.push_back(showVariable(name, given.text));
  if (missing.empty()) return;
  result.find(Severity::kWarning, "this process lacks the rules' defaults: " + joined(missing, ", "),
              "start the job with `crossdock run --deterministic --`, or set them");
}

/// The message of what `action` throws, or "".
template <typename Action>
std::string refusalOf(Action action) {
  try {
    action();
    return "";
  } catch (const Error& error) {
    return error.what();
  }
}

void checkLauncher(const Evidence& evidence, Result& result) {
  const auto isSet = [&](const char* name) { return !evidence.value(name).empty(); };
  for (const char* name : {"NNODES", "NUM_NODES", "GPUS_PER_NODE"}) {
    if (isSet(name)) result.state(evidence.show(name));
  }
  if (isSet("NUM_NODES") && !isSet("NNODES")) {
    result.find(
        Severity::kWarning,
        evidence.show("NUM_NODES") + " is set but NNODES is not, so a script that reads NNODES uses its own default",
        "set NNODES to the same number");
  }

  job::Lineage lineage = job::readLineage();
  std::optional<Launch> launch;
  const std::string refusal = refusalOf([&] {
    job::requireOneNodeCount(lineage.own);
    launch = job::detectLaunch(lineage);
  });
  if (launch)
    result.state(fmt::format("{}: {} from {}", launch->launcher, counted(launch->ranks, "rank"), launch->origin));
  if (refusal.empty()) {
    if (result.facts.empty()) result.skip("none");
    return;
  }
  // Counts that disagree are wrong for any job. Other refusals, as of Kubeflow's variables, hinder only our commands.
  for (const char* name : {"NNODES", "NUM_NODES"}) lineage.own.unset(name);
  const bool counts = refusalOf([&] { static_cast<void>(job::detectLaunch(lineage)); }) != refusal;
  const std::size_t split = std::min(refusal.find("; "), refusal.find(". "));
  result.find(counts ? Severity::kError : Severity::kWarning, refusal.substr(0, split),
              split == std::string::npos ? "correct the launcher's variables" : refusal.substr(split + 2));
}

}  // namespace

std::vector<Check> jobChecks() {
  return {{"profile", checkProfile, Scope::kNode},
          {"determinism", checkDeterminism},
          {"launcher", checkLauncher, Scope::kNode}};
}

}  // namespace crossdock::tools::doctor
