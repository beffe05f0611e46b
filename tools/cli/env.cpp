#include <memory>

#include "command.hpp"
#include "common/text.hpp"
#include "inspect/environment/commands.hpp"
#include "inspect/environment/profile.hpp"

namespace crossdock::tools::cli {
namespace {

std::vector<Option> environmentOptions(EnvironmentFlags& flags) {
  return {{"Environment", "--profile", "NAME|FILE", "A built-in profile, or your own in YAML", &flags.profile},
          {"Environment", "--source", "SCRIPT",
           "Take over a shell script's changes to the environment; may be repeated", &flags.scripts},
          {"Environment", "--deterministic", "", "Fill in what repeatable training needs, and refuse what prevents it",
           &flags.deterministic},
          {"Environment", "--root", "DIR", "Discover devices and paths under this folder instead of /", &flags.root}};
}

std::string environmentFooter() {
  std::vector<std::vector<std::string>> rows;
  for (const Profile& profile : builtInProfiles()) rows.push_back({profile.name, profile.summary});
  return "Profiles:\n" + formatTable(rows) +
         "\nYour own settings win over a script's, and a script's over the profile's. Path lists are joined.";
}

}  // namespace

Command envCommand() {
  const auto flags = std::make_shared<EnvironmentFlags>();
  const auto format = std::make_shared<Flag>();
  std::vector<Option> options = environmentOptions(*flags);
  options.push_back(
      {"Output", "--format", "sh|json|k8s", "Default: sh, for eval \"$(crossdock env ...)\"", format.get()});
  return {
      "env", "Print the job's environment, with each value's origin", environmentFooter(), options,
      [flags, format](bool /*json*/, const Publish& publish) { return printEnvironment(*flags, *format, publish); }};
}

Command runCommand() {
  const auto flags = std::make_shared<EnvironmentFlags>();
  const auto command = std::make_shared<std::vector<std::string>>();
  return {
      "run",
      "Run the command after -- in the job's environment",
      environmentFooter(),
      environmentOptions(*flags),
      [flags, command](bool /*json*/, const Publish& publish) { return runInEnvironment(*flags, *command, publish); },
      {command.get(), "-- COMMAND [ARGUMENT...]"}};
}

}  // namespace crossdock::tools::cli
