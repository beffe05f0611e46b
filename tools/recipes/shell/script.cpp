#include "recipes/shell/script.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <utility>

#include "common/input/environment.hpp"
#include "common/text.hpp"
#include "recipes/shell/shell.hpp"

namespace crossdock::tools {
namespace {

/// A longer loop is treated as one of unknown length.
constexpr std::size_t kMostPasses = 128;
constexpr int kMostNestedCommands = 256;

}  // namespace

Script readScript(std::string_view text, const Place& start, bool isFile) { return Shell(start, isFile).read(text); }

Shell::Shell(const Place& start, bool isFile) : start_(start), here_(start) {
  store("@", {});
  if (!isFile) return;
  const std::filesystem::path path = std::filesystem::absolute(*start.source).lexically_normal();
  folder_ = path.parent_path();
  for (const char* name : {"0", "BASH_SOURCE"}) store(name, {path.string()});
}

Script Shell::read(std::string_view text) {
  for (const std::string& line : splitList(text, '\n')) {
    if (!line.starts_with("#SBATCH")) continue;
    for (const std::string_view option : {" --nodes", " -N"}) {
      const std::size_t at = line.find(option);
      if (at == std::string::npos) continue;
      const std::size_t from = std::min(line.find_first_not_of("= \t", at + option.size()), line.size());
      const std::string count = line.substr(from, line.find_first_of(" \t#", from) - from);
      storeSlurmNodes(parseInteger(count) ? count : unknown("$SLURM_NNODES"));
    }
  }
  runText(text, start_);
  if (!state_.isReached && !exited_ && state_.failure) script_.failure = state_.failure;
  return std::move(script_);
}

void Shell::runText(std::string_view text, const Place& start) {
  charge(text.size() / 8, text.size());
  run(parsed_.emplace_back(parseShell(text, start)));
}

void Shell::run(const ShellCommand& command) {
  if (!state_.isReached) return;
  here_ = command.place;
  charge(4);
  if (++depth_ > kMostNestedCommands) here_.reject("functions and blocks nest too deeply");
  for (const Node& target : command.targets) expand(target, Expansion::kString);
  Saved printed;
  if (command.isSilenced) {
    save(printed, ">");
    state_.variables.erase(">");
  }
  runKind(command);
  restore(printed);
  --depth_;
}

void Shell::runKind(const ShellCommand& command) {
  using enum ShellCommand::Kind;
  const std::vector<ShellCommand>& parts = command.parts;
  switch (command.kind) {
    case kSimple:
      return runSimple(command);
    case kTest: {
      Words words;
      for (const Node& word : command.words) {
        const bool isPattern = !words.empty() && (words.back() == "=" || words.back() == "==" || words.back() == "!=");
        words.push_back(expandString(word.text(), isPattern ? Expansion::kPattern : Expansion::kString));
      }
      state_.succeeded = test(words, true);
      return;
    }
    case kArithmetic: {
      const std::string value = calculate(expandString(command.words[0].text()));
      state_.succeeded = isKnown(value) ? Maybe(value != "0") : std::nullopt;
      return;
    }
    case kList:
      for (const ShellCommand& part : parts) run(part);
      return;
    case kChain:
      return runChain(command);
    case kNot:
      run(parts[0]);
      state_.succeeded = negation(state_.succeeded);
      return;
    case kSubshells: {
      // What passes through a pipe is not followed.
      Saved printed;
      if (parts.size() > 1) save(printed, ">");
      for (const ShellCommand& part : parts) subshell([&] { run(part); });
      restore(printed);
      if (parts.size() == 1) return;
      print(unknown(substitution_));
      state_.succeeded = std::nullopt;
      return;
    }
    case kIf:
      return runIf(parts);
    case kWhile:
      return loop(
          command.place,
          [&] {
            run(parts[0]);
            return state_.succeeded;
          },
          [&] {
            catching(continued_, [&] { run(parts[1]); });
            if (parts.size() > 2) run(parts[2]);
          });
    case kFor:
      return runFor(command);
    case kCase:
      return runCase(expandString(command.words[0].text()), command.place, parts);
    case kFunction:
      state_.functions[command.words[0].text()] = {parts.data()};
      state_.succeeded = true;
      return;
  }
}

void Shell::runChain(const ShellCommand& chain) {
  const int presumptions = presumptions_;
  run(chain.parts[0]);
  for (std::size_t at = 1; at < chain.parts.size() && state_.isReached; ++at) {
    const bool isAnd = chain.words[at - 1].text() == "&&";
    branch(
        isAnd ? state_.succeeded : negation(state_.succeeded), presumptions, chain.place, [&] { run(chain.parts[at]); },
        [&] { state_.succeeded = !isAnd; });
  }
}

void Shell::runIf(std::span<const ShellCommand> parts) {
  state_.succeeded = true;
  if (parts.empty()) return;
  const int presumptions = presumptions_;
  run(parts[0]);
  if (parts.size() == 1 || !state_.isReached) return;
  branch(
      state_.succeeded, presumptions, parts[0].place, [&] { run(parts[1]); }, [&] { runIf(parts.subspan(2)); });
}

void Shell::runCase(const std::string& subject, const Place& place, std::span<const ShellCommand> arms) {
  state_.succeeded = true;
  if (arms.empty()) return;
  Maybe holds = false;
  for (const Node& pattern : arms[0].words) {
    holds = either(holds, matches(subject, expandString(pattern.text(), Expansion::kPattern)));
  }
  branch(
      holds, presumptions_, place, [&] { run(arms[0]); }, [&] { runCase(subject, place, arms.subspan(1)); });
}

void Shell::runFor(const ShellCommand& command) {
  Words values;
  for (const Node& word : std::span(command.words).subspan(1)) {
    for (std::string& value : expand(word, Expansion::kFields)) {
      values.push_back(isOneWord(value) || !isKnown(value) ? std::move(value) : unknown(value));
    }
  }
  const bool isCounted = values.size() < kMostPasses && std::ranges::all_of(values, isKnown);
  std::size_t next = 0;
  loop(
      command.place, [&] { return isCounted ? Maybe(next < values.size()) : std::nullopt; },
      [&] {
        store(command.words[0].text(), {isCounted ? values[next++] : doubted(joined(values, " "), branchMark_)});
        catching(continued_, [&] { run(command.parts[0]); });
      });
}

void Shell::loop(const Place& place, const std::function<Maybe()>& goesOn, const Action& pass) {
  catching(broken_, [&] {
    std::ptrdiff_t doubtful = -1;
    for (std::size_t passes = 0; state_.isReached; ++passes) {
      const Maybe holds = goesOn();
      if (holds == false || !state_.isReached) break;
      if (holds && passes < kMostPasses) {
        pass();
        continue;
      }
      // A doubt may take a pass to reach the next variable.
      branch(std::nullopt, presumptions_, place, pass, [] {});
      const std::ptrdiff_t before = std::exchange(
          doubtful, std::ranges::count_if(state_.variables,
                                          [](const auto& each) { return !isKnown(joined(each.second.items, "")); }));
      if (doubtful <= before) break;
    }
  });
  state_.succeeded = std::nullopt;
}

void Shell::branch(Maybe holds, int presumptions, const Place& place, const Action& yes, const Action& no) {
  if (++depth_ > kMostNestedCommands) place.reject("this has too many branches");
  if (!holds) {
    const std::string mark =
        Doubt{Doubt::Kind::kBranch, std::to_string(place.line), "the branch or loop on " + lineOf(place)}.mark();
    State other = snapshot();
    branchMark_ = mark;
    yes();
    std::swap(state_, other);
    branchMark_ = mark;
    no();
    branchMark_ = mark;
    join(std::move(other));
  } else if (presumptions == presumptions_) {
    (*holds ? yes : no)();
  } else {
    State before = snapshot();
    const bool hadExited = exited_.has_value();
    const std::size_t started = script_.invocations.size();
    (*holds ? yes : no)();
    const bool givesUp = !hadExited && exited_ && started == script_.invocations.size();
    // The script demands what was presumed to be absent, so a real run goes the other way.
    if (!state_.isReached && (state_.failure || givesUp)) {
      state_ = std::move(before);
      (*holds ? no : yes)();
    }
  }
  --depth_;
}

void Shell::join(State other) {
  if (!state_.isReached && (other.isReached || state_.failure)) std::swap(state_, other);
  if (!other.isReached) return;
  if (state_.succeeded != other.succeeded) state_.succeeded = std::nullopt;
  for (const auto& [name, variable] : other.variables)
    state_.variables.try_emplace(name, Variable{.place = variable.place});
  for (auto& [name, variable] : state_.variables) {
    const Variable& rival = other.variables[name];
    variable.isExported = variable.isExported || rival.isExported;
    variable.isInteger = variable.isInteger || rival.isInteger;
    variable.isLocal = variable.isLocal && rival.isLocal;
    if (variable.refersTo != rival.refersTo)
      here_.reject(fmt::format("only a run could settle which variable {} stands for", name));
    if (variable.items == rival.items) continue;
    charge(0, (variable.items.size() + rival.items.size()) * branchMark_.size());
    variable.items = eitherOf(rival.items, variable.items, branchMark_);
    charge(0, joined(variable.items, "").size());
  }
  for (auto& [name, own] : state_.functions) own.mayBeAbsent = own.mayBeAbsent || !other.functions.contains(name);
  for (const auto& [name, rival] : other.functions) {
    Function& own = state_.functions.try_emplace(name, Function{rival.body, true}).first->second;
    own = {own.body == rival.body ? own.body : nullptr, own.mayBeAbsent || rival.mayBeAbsent};
  }
}

Shell::State Shell::snapshot() {
  std::size_t steps = state_.functions.size();
  for (const auto& [name, variable] : state_.variables) {
    ++steps;
    for (const std::string& item : variable.items) steps += 1 + item.size() / 256;
  }
  charge(steps);
  return state_;
}

void Shell::leave(std::optional<State>& slot) {
  if (slot) join(std::move(*slot));
  slot = snapshot();
  state_.isReached = false;
}

void Shell::catching(std::optional<State>& slot, const Action& body) {
  std::optional<State> outer = std::exchange(slot, std::nullopt);
  body();
  if (std::optional<State> left = std::exchange(slot, std::move(outer))) join(std::move(*left));
}

void Shell::subshell(const Action& body) {
  State outer = snapshot();
  // None of the ways to leave reaches further than this shell.
  catching(exited_, [&] { catching(returned_, [&] { catching(broken_, [&] { catching(continued_, body); }); }); });
  outer.succeeded = state_.isReached ? state_.succeeded : false;
  if (outer.variables.contains(">") && state_.variables.contains(">")) outer.variables[">"] = state_.variables[">"];
  state_ = std::move(outer);
}

}  // namespace crossdock::tools
