#include "inspect/environment/commands.hpp"

#include <fmt/core.h>
#include <unistd.h>

#include <cerrno>
#include <cstring>
#include <utility>

#include "common/document/document.hpp"
#include "inspect/environment/formats.hpp"
#include "inspect/environment/resolve.hpp"

#include "common/report.hpp"
#include "common/text.hpp"

namespace crossdock::tools {
namespace {

Resolved resolve(const EnvironmentFlags& flags) {
  EnvironmentRequest request{
      .scripts = flags.scripts, .deterministic = flags.deterministic, .root = flags.root.value_or("/")};
  if (flags.profile) request.profile = loadProfile(*flags.profile);
  return resolveEnvironment(processEnvironment(), request);
}

/// Says the notes and the violations, and returns the report without its text.
Report announce(std::string_view command, const EnvironmentFlags& flags, const Resolved& resolved) {
  for (const std::string& note : resolved.notes) say(note);
  const ExitCode exit = resolved.violations.empty() ? ExitCode::kPass : ExitCode::kFail;
  if (exit == ExitCode::kFail) say(describeViolations(resolved.violations));

  Node violations = Node::list();
  for (const Violation& violation : resolved.violations) {
    violations.add(Node::map({{"name", violation.name},
                              {"value", violation.value},
                              {"origin", violation.origin},
                              {"reason", violation.reason},
                              {"accepted", violation.accepted},
                              {"repair", violation.repair}}));
  }
  Node report = reportHead(command, exit);
  report.set("profile", flags.profile);
  report.set("determinism_version", flags.deterministic ? Node(kDeterminismVersion) : Node());
  report.set("variables", toNode(resolved));
  report.set("violations", violations);
  report.set("notes", resolved.notes);
  return {exit, "", writeJson(report)};
}

/// What a format cannot carry.
void noteLimits(Resolved& resolved, const std::string& format) {
  for (const std::string& name : printedNames(resolved)) {
    const std::string& origin = resolved.environment.at(name).origin;
    if (resolved.secrets.contains(name)) {
      if (origin == kUserOrigin) continue;
      resolved.notes.push_back(name + " is a secret, so its value is not printed; `crossdock run` passes it on");
    } else if (format == "k8s" && (isPathList(name) || origin.ends_with(kFoundOnNode))) {
      resolved.notes.push_back(
          name +
          " has this machine's value, which would replace the pod's; `crossdock run` in the pod finds the pod's");
    }
  }
}

}  // namespace

ExitCode printEnvironment(const EnvironmentFlags& flags, const Flag& format, const Publish& publish) {
  const std::string form = flagOrDefault("--format", format, "sh").choice({"sh", "json", "k8s"});
  Resolved resolved = resolve(flags);
  noteLimits(resolved, form);
  if (printedNames(resolved).empty()) {
    resolved.notes.emplace_back(
        "there is nothing to set; give --profile, --source or --deterministic, which --help explains");
  }
  Report report = announce("env", flags, resolved);
  if (form == "json") {
    report.text = report.json;
  } else if (report.exit == ExitCode::kPass) {
    report.text = form == "sh" ? toShell(resolved) : toKubernetes(resolved);
  }
  publish(report);
  return report.exit;
}

ExitCode runInEnvironment(const EnvironmentFlags& flags, std::vector<std::string> command, const Publish& publish) {
  if (command.empty())
    rejectInput("there is no command to run; give it after --, as in `crossdock run -- python a.py`");
  const Resolved resolved = resolve(flags);
  if (const Report report = announce("run", flags, resolved); report.exit != ExitCode::kPass) {
    publish(report);
    return report.exit;
  }

  std::vector<std::string> entries = entriesOf(resolved.environment);
  std::vector<char*> envp = pointersTo(entries);
  const std::vector<char*> argv = pointersTo(command);
  // execvp searches this process's PATH, which has to be the job's.
  char** const own = std::exchange(environ, envp.data());
  execvp(argv[0], argv.data());
  const int failure = errno;
  environ = own;

  const auto exit = static_cast<ExitCode>(failure == ENOENT ? 127 : 126);
  const Error error(
      ErrorCode::kInvalidArgument,
      fmt::format("cannot run {}: {}", inQuotes(command[0].substr(0, command[0].find('='))), std::strerror(failure)));
  say(error.what());
  publish(failureReport("run", error, {}, exit));
  return exit;
}

}  // namespace crossdock::tools
