#include <CLI/CLI.hpp>
#include <algorithm>
#include <cerrno>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <string_view>

#include "command.hpp"

namespace crossdock::cli {
namespace {

void declare(CLI::App& app, const Command& command) {
  CLI::App* subcommand = app.add_subcommand(command.name, command.summary)->footer(command.footer);
  subcommand->add_flag("--json")->description("Print the result as one JSON object")->disable_flag_override();
  for (const Option& option : command.options) {
    const auto store = [value = option.value](const std::string& text) { *value = text; };
    subcommand->add_option_function<std::string>(option.name, store, option.help)
        ->type_name(option.valueName)
        ->group(option.group)
        ->multi_option_policy(CLI::MultiOptionPolicy::TakeLast);
  }
}

/// A report that cannot be written must not pass for one that was.
void print(const std::string& text) {
  if (std::fwrite(text.data(), 1, text.size(), stdout) == text.size() && std::fflush(stdout) == 0) return;
  ops::say(std::string("cannot write the result: ") + std::strerror(errno));
  std::_Exit(static_cast<int>(ops::ExitCode::kFail));
}

ops::ExitCode run(int argc, char** argv) {
  // Found by hand, since it also governs the report of a command line that does not parse.
  const bool json = std::any_of(argv + 1, argv + argc,
                                [](std::string_view word) { return word == "--json" || word == "--json=true"; });
  const ops::Publish publish = [json](const ops::Report& report) { print(json ? report.json : report.text); };

  const std::vector<Command> commands{probeCommand(), benchCommand()};
  CLI::App app("Crossdock moves Mixture-of-Experts tokens to their experts and back.", "crossdock");
  app.set_version_flag("--version", "crossdock " CROSSDOCK_VERSION);
  app.require_subcommand(0, 1);
  for (const Command& command : commands) declare(app, command);

  std::string problem = "no subcommand was given";
  try {
    app.parse(argc, argv);
    for (const Command& command : commands) {
      if (app.got_subcommand(command.name)) return command.run(json, publish);
    }
    std::fputs(app.help().c_str(), stderr);
  } catch (const CLI::Success& request) {
    app.exit(request);
    return ops::ExitCode::kPass;
  } catch (const CLI::ParseError& error) {
    problem = error.what();
  }
  const std::string name = app.get_subcommands().empty() ? "" : app.get_subcommands().front()->get_name();
  const Error error(ErrorCode::kInvalidArgument,
                    problem + "; see `crossdock " + name + (name.empty() ? "" : " ") + "--help`");
  ops::say(error.what());
  publish(ops::failureReport(name, error));
  return ops::ExitCode::kUsage;
}

}  // namespace
}  // namespace crossdock::cli

int main(int argc, char** argv) {
  try {
    return static_cast<int>(crossdock::cli::run(argc, argv));
  } catch (const std::exception& error) {
    std::fprintf(stderr, "crossdock: %s\n", error.what());
    return static_cast<int>(crossdock::ops::ExitCode::kFail);
  }
}
