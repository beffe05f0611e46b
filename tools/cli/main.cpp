#include <CLI/CLI.hpp>
#include <algorithm>
#include <cerrno>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <string_view>

#include "command.hpp"
#include "common/input/spelling.hpp"
#include "inspect/doctor/steps.hpp"

namespace crossdock::tools::cli {
namespace {

CLI::Option* declare(CLI::App& app, const Option& option) {
  if (bool* const* on = std::get_if<bool*>(&option.value)) {
    return app
        .add_flag_callback(
            option.name, [on = *on] { *on = true; }, option.help)
        ->disable_flag_override();
  }
  CLI::Option* declared = app.add_option(option.name)->description(option.help)->type_name(option.valueName);
  if (Flag* const* last = std::get_if<Flag*>(&option.value)) {
    return declared->multi_option_policy(CLI::MultiOptionPolicy::TakeLast)
        ->each([last = *last](const std::string& text) { *last = text; });
  }
  // A positional list takes all the words that are left; a repeated flag takes one each time.
  if (declared->get_positional()) declared->expected(1, -1)->allow_extra_args();
  return declared->multi_option_policy(CLI::MultiOptionPolicy::TakeAll)
      ->each(
          [all = std::get<std::vector<std::string>*>(option.value)](const std::string& text) { all->push_back(text); });
}

/// CLI11 never sees the words after `--`, so it would leave them out of the usage line.
struct UsageWithTail : CLI::Formatter {
  std::string tail;
  std::string make_usage(const CLI::App* app, std::string name) const override {
    std::string usage = Formatter::make_usage(app, std::move(name));
    return usage.insert(usage.find_last_not_of('\n') + 1, " " + tail);
  }
};

void declare(CLI::App& app, const std::vector<Command>& commands) {
  app.require_subcommand(0, 1);
  for (const Command& command : commands) {
    CLI::App& subcommand = *app.add_subcommand(command.name, command.summary)->footer(command.footer);
    if (command.passedOn.words != nullptr) {
      const auto formatter = std::make_shared<UsageWithTail>();
      formatter->tail = command.passedOn.usage;
      subcommand.formatter(formatter);
    }
    subcommand.add_flag("--json")->description("Print the result as one JSON object")->disable_flag_override();
    for (const Option& option : command.options) {
      declare(subcommand, option)->group(option.group)->required(option.required);
    }
    declare(subcommand, command.subcommands);
  }
}

/// The innermost command that the line names.
struct Choice {
  const CLI::App* app;
  const Command* command = nullptr;
  std::string name{};  ///< Such as "card check".
};

Choice choiceOf(const CLI::App& app, const std::vector<Command>& commands) {
  for (const Command& command : commands) {
    if (!app.got_subcommand(command.name)) continue;
    Choice choice = choiceOf(*app.get_subcommand(command.name), command.subcommands);
    choice.name = choice.command == nullptr ? command.name : command.name + " " + choice.name;
    if (choice.command == nullptr) choice.command = &command;
    return choice;
  }
  return {&app};
}

/// A report that cannot be written must not pass for one that was.
void print(const std::string& text) {
  if (std::fwrite(text.data(), 1, text.size(), stdout) == text.size() && std::fflush(stdout) == 0) return;
  say(std::string("cannot write the result: ") + std::strerror(errno));
  std::_Exit(static_cast<int>(ExitCode::kFail));
}

ExitCode refuse(const std::string& name, const std::string& problem, const Publish& publish) {
  const Error error(ErrorCode::kInvalidArgument,
                    problem + "; see `crossdock " + name + (name.empty() ? "" : " ") + "--help`");
  say(error.what());
  publish(failureReport(name, error));
  return ExitCode::kUsage;
}

/// For a word that is left over, the subcommand or option that it is a slip of the finger away from.
std::string suggestion(const CLI::App& app) {
  std::vector<std::string> names;
  for (const CLI::App* subcommand : app.get_subcommands({})) names.push_back(subcommand->get_name());
  for (const CLI::Option* option : app.get_options()) names.push_back(option->get_name());
  for (const std::string& word : app.remaining()) {
    const std::string typed = word.substr(0, word.find('='));
    if (const auto name = nearestName(typed, names, typed.size() > 4 ? 2 : 1)) return " (did you mean " + *name + "?)";
  }
  return "";
}

ExitCode run(int argc, char** argv) {
  char** const end = argv + argc;
  char** const dashes = std::find(argv + 1, end, std::string_view("--"));
  const std::vector<std::string> passedOn(dashes == end ? end : dashes + 1, end);
  // Found by hand, since it also governs the report of a command line that does not parse.
  const bool json =
      std::any_of(argv + 1, dashes, [](std::string_view word) { return word == "--json" || word == "--json=true"; });
  const Publish publish = [json](const Report& report) { print(json ? report.json : report.text); };

  const std::vector<Command> commands{
      probeCommand(), benchCommand(),   balanceCommand(), doctorCommand(), envCommand(),
      runCommand(),   compareCommand(), layoutCommand(),  cardCommand(),   manifestCommand(),
  };
  CLI::App app("Crossdock moves Mixture-of-Experts tokens to their experts and back.", "crossdock");
  app.set_version_flag("--version", "crossdock " CROSSDOCK_VERSION);
  declare(app, commands);
  try {
    app.parse(static_cast<int>(dashes - argv), argv);
  } catch (const CLI::Success& request) {
    app.exit(request);
    return ExitCode::kPass;
  } catch (const CLI::ParseError& error) {
    const Choice choice = choiceOf(app, commands);
    return refuse(choice.name, error.what() + suggestion(*choice.app), publish);
  }

  const auto [chosen, command, name] = choiceOf(app, commands);
  if (command == nullptr || !command->run) {
    std::fputs(chosen->help().c_str(), stderr);
    return refuse(name, "no subcommand was given", publish);
  }
  if (command->passedOn.words != nullptr) {
    *command->passedOn.words = passedOn;
  } else if (!passedOn.empty()) {
    return refuse(name, name + " takes nothing after --", publish);
  }
  try {
    return command->run(json, publish);
  } catch (...) {
    const Error error = currentError();
    const Report report = failureReport(name, error);
    say(error.what());
    publish(report);
    return report.exit;
  }
}

}  // namespace
}  // namespace crossdock::tools::cli

int main(int argc, char** argv) {
  namespace doctor = crossdock::tools::doctor;
  if (argc > 1 && argv[1] == doctor::kStepsArgument) doctor::serveSteps({argv + 2, argv + argc});
  try {
    return static_cast<int>(crossdock::tools::cli::run(argc, argv));
  } catch (const std::exception& error) {
    std::fprintf(stderr, "crossdock: %s\n", error.what());
    return static_cast<int>(crossdock::tools::ExitCode::kFail);
  }
}
