#include <fmt/core.h>

#include <algorithm>
#include <utility>

#include "common/input/environment.hpp"
#include "common/text.hpp"
#include "recipes/shell/shell.hpp"

namespace crossdock::tools {
namespace {

/// `name[subscript]+=value`, as it was written.
struct Assignment {
  std::string name;
  std::string_view subscript;
  bool appends;
  std::string_view value;
};

std::optional<Assignment> assignmentIn(std::string_view word) {
  const std::string_view name = word.substr(0, lengthOfName(word));
  word.remove_prefix(name.size());
  const std::string_view subscript = word.starts_with('[') ? word.substr(0, word.find(']') + 1) : "";
  word.remove_prefix(subscript.size());
  const bool appends = word.starts_with("+=");
  if (!isVariableName(name) || !(appends || word.starts_with('='))) return std::nullopt;
  return Assignment{std::string(name), subscript, appends, word.substr(appends ? 2 : 1)};
}

bool isOneOf(std::string_view word, std::initializer_list<std::string_view> names) {
  return std::ranges::find(names, word) != names.end();
}

bool isDeclaration(std::string_view name) {
  return isOneOf(name, {"export", "declare", "typeset", "local", "readonly"});
}

/// What `printf` prints, if its format has only "%s", "%.0s" and "\n".
std::optional<std::string> formatted(std::span<const std::string> words) {
  if (!words.empty() && words[0] == "--") words = words.subspan(1);
  if (words.empty() || !std::ranges::all_of(words, isKnown) || words.size() * words[0].size() > kMaxValueBytes)
    return std::nullopt;
  std::string text;
  std::size_t used = 1;
  std::size_t before = 0;
  // The format is used again for as long as it takes words.
  while (before == 0 || (before < used && used < words.size())) {
    before = used;
    for (std::string_view rest = words[0]; !rest.empty();) {
      const std::size_t slot = rest.starts_with("%s") ? 2 : rest.starts_with("%.0s") ? 4 : 0;
      const bool isEscape = rest.starts_with("\\n");
      if (slot == 0 && !isEscape && (rest[0] == '%' || rest[0] == '\\')) return std::nullopt;
      if (slot == 2 && used < words.size()) text += words[used];
      if (slot == 0) text += isEscape ? '\n' : rest[0];
      used += slot > 0 ? 1 : 0;
      rest.remove_prefix(slot > 0 ? slot : isEscape ? 2 : 1);
    }
  }
  return text;
}

}  // namespace

void Shell::runSimple(const ShellCommand& command) {
  const auto first = std::ranges::find_if(command.words, [](const Node& word) { return !assignmentIn(word.text()); });
  if (first != command.words.end() && isDeclaration(first->text())) {
    return declare(first->text(), {first + 1, command.words.end()});
  }
  std::vector<Node> words;
  for (const Node& word : std::span(first, command.words.end())) {
    for (std::string& text : expand(word, Expansion::kFields)) {
      // Without quotes, a variable that is presumed empty leaves `[ -n ]`, which holds.
      const bool vanishes = words.empty() ? isOnly(Doubt::Kind::kBranch, text)
                                          : words[0].text() == "[" && words.back().text() == "-n" &&
                                                word.text().starts_with('$') && isOnly(Doubt::Kind::kOutside, text);
      if (!vanishes) words.emplace_back(Node::Kind::kString, std::move(text), word.place());
    }
  }
  // An assignment succeeds unless a command in it fails. Before a command, it holds for that alone.
  const Maybe before = std::exchange(state_.succeeded, true);
  const std::span assignments(command.words.begin(), first);
  if (!words.empty() && dependsOnBranch(words[0].text())) {
    // The command may be absent, as when `eval` is given a value that is in doubt.
    const Action alone = [&] {
      for (const Node& word : assignments) assign(word, nullptr);
    };
    branch(std::nullopt, presumptions_, command.place, alone, [] {});
  }
  Saved saved;
  for (const Node& word : assignments) {
    const std::string name = assign(word, words.empty() ? nullptr : &saved);
    if (!words.empty()) state_.variables[name].isExported = true;
  }
  if (words.empty()) return;
  Node input = command.input ? command.input->body : Node();
  if (!input.isNull() && command.input->expands) {
    const Quoting quoting = command.input->isWord ? Quoting::kNone : Quoting::kDocument;
    input = {input.kind(), joined(expand(input, Expansion::kString, quoting), ""), input.place()};
  }
  here_ = command.place;
  state_.succeeded = before;
  invoke(words, input);
  restore(saved);
}

void Shell::invoke(std::span<const Node> words, const Node& input) {
  const std::string& name = words[0].text();
  Words arguments;
  for (const Node& word : words.subspan(1)) arguments.push_back(word.text());
  const std::string stem = name.substr(0, name.find(kMarkStart));
  if (const auto function = state_.functions.lower_bound(stem);
      function != state_.functions.end() && !stem.empty() &&
      (isKnown(name) ? function->first == name : function->first.starts_with(stem))) {
    const Function called = function->second;
    if (called.body == nullptr || !isKnown(name)) here_.reject("only a run could settle which function this calls");
    Saved locals;
    Saved* const outer = std::exchange(locals_, &locals);
    save(locals, "@");
    store("@", arguments);
    const Action call = [&] { catching(returned_, [&] { run(*called.body); }); };
    branch(called.mayBeAbsent ? std::nullopt : Maybe(true), presumptions_, Place(here_), call, [] {});
    for (auto& [local, global] : locals) {
      if (local == "@" || !state_.isReached || state_.variables[local].isLocal) continue;
      // Only some ways through the function made it local.
      if (!global) global.emplace();
      global->items = eitherOf(global->items, state_.variables[local].items,
                               Doubt{Doubt::Kind::kBranch, "", "the branches of " + name}.mark());
    }
    restore(locals);
    locals_ = outer;
    return;
  }
  if (isOneOf(name, {"exec", "command", "builtin"}) && !arguments.empty() && arguments[0].find_first_of("-{") != 0) {
    if (isOneOf(arguments[0], {"exec", "command", "builtin"})) here_.reject(fmt::format("`{}` is given twice", name));
    invoke(words.subspan(1), input);
    if (name == "exec" && state_.isReached) leave(exited_);
    return;
  }
  if (runFlowBuiltin(name, arguments)) return;
  state_.succeeded = true;
  if (isDeclaration(stem)) {
    std::vector<Node> quoted;
    for (const std::string& text : arguments) quoted.emplace_back(Node::Kind::kString, shellQuoted(text), here_);
    branch(
        isKnown(name) ? Maybe(true) : std::nullopt, presumptions_, Place(here_), [&] { declare(stem, quoted); }, [] {});
  } else if (!runVariableBuiltin(name, arguments, input) && !runPrinter(name, arguments)) {
    start(words, input);
  }
}

bool Shell::runFlowBuiltin(const std::string& name, const Words& arguments) {
  if (name == "return" && locals_ == nullptr && state_.variables["0"].items == state_.variables["BASH_SOURCE"].items) {
    state_.succeeded = false;  // This is how a script asks whether it is sourced.
  } else if (name == "exit" || name == "return") {
    if (!arguments.empty()) state_.succeeded = isKnown(arguments[0]) ? Maybe(arguments[0] == "0") : std::nullopt;
    if (name == "return" || state_.succeeded != false) {
      leave(name == "return" ? returned_ : exited_);
    } else {
      state_.isReached = false;
      state_.failure = here_;
    }
  } else if (name == "break" || name == "continue") {
    if (!arguments.empty() && arguments[0] != "1") here_.reject(fmt::format("`{}` with a number is not read", name));
    leave(name == "break" ? broken_ : continued_);
  } else if (name == "[" || name == "test") {
    state_.succeeded =
        test(std::span(arguments).first(arguments.size() - (name == "[" && !arguments.empty() ? 1 : 0)), false);
  } else if (isOneOf(name, {"true", "false", ":", "mkdir"})) {
    state_.succeeded = name != "false";
  } else if (name == "source" || name == ".") {
    source(arguments);
  } else if (name == "trap") {
    if (std::ranges::count(arguments, "DEBUG") > 0) noteUnread("what this `trap` does");
  } else if (name == "shopt") {
    for (const std::string& option : arguments) {
      if (isOneOf(option, {"nocasematch", "lastpipe"})) here_.reject(fmt::format("`shopt {}` is not read", option));
    }
  } else if (name == "eval") {
    const std::string text = joined(arguments, " ");
    const std::string_view program = trimmed(text).substr(0, trimmed(text).find_first_of(" ="));
    if (!isKnown(program)) noteUnread("what `eval` runs");
    runText(text, Place(here_));
  } else {
    return false;
  }
  return true;
}

bool Shell::runVariableBuiltin(const std::string& name, const Words& arguments, const Node& input) {
  Words& given = state_.variables["@"].items;
  const std::string options = joined(std::span(arguments).first(std::max<std::size_t>(arguments.size(), 1) - 1), " ");
  if (name == "unset") {
    for (const std::string& target : arguments) {
      if (arguments[0] == "-f") {
        state_.functions.erase(target);
      } else if (isVariableName(target)) {
        Variable& variable = state_.variables[arguments[0] == "-n" ? target : resolved(target)];
        variable = {.place = here_, .isLocal = variable.isLocal};
      } else if (!target.starts_with('-')) {
        storeUnknown(target);
      }
    }
  } else if (name == "let") {
    for (const std::string& text : arguments) calculate(text);
    state_.succeeded = std::nullopt;
  } else if (name == "shift") {
    const auto count = arguments.empty() ? 1 : parseInteger(arguments[0]).value_or(-1);
    charge(4 * given.size());
    state_.succeeded = count <= std::ssize(given);
    const auto end = given.begin() + (count >= 0 && count <= std::ssize(given) ? count : 0);
    if (count < 0 || std::any_of(given.begin(), end, dependsOnBranch)) {
      for (std::string& word : given)
        word = doubted(word, Doubt{Doubt::Kind::kBranch, "", "the `shift` on " + lineOf(here_)}.mark());
    } else {
      given.erase(given.begin(), end);
    }
  } else if (name == "set") {
    auto word = arguments.begin();
    for (; word != arguments.end() && *word != "--" && word->find_first_of("-+") == 0; ++word) {
      const bool isOn = word->starts_with('-');
      const bool isNamed = word->ends_with('o') && word + 1 != arguments.end();
      if (word->find('a') != std::string::npos || (isNamed && word[1] == "allexport")) state_.exportsAll = isOn;
      if (isNamed) ++word;
    }
    if (word != arguments.end()) given.assign(word + (*word == "--" ? 1 : 0), arguments.end());
  } else if (name == "getopts" && given.empty() && arguments.size() == 2) {
    state_.succeeded = false;
  } else if (name == "read" && !input.isNull() && isOneOf(options, {"-r -d ", "-rd ", "-d  -r"})) {
    store(arguments.back(), {std::string(trimmed(input.text()))});
    state_.succeeded = false;
  } else if (name == "read" && !input.isNull() && isOneOf(options, {"-r -a", "-ra"}) &&
             isVariableName(arguments.back())) {
    store(arguments.back(), {input.text().substr(0, input.text().find('\n'))});
    store(arguments.back(), expand({Node::Kind::kString, '$' + arguments.back(), here_}, Expansion::kFields));
  } else if (isOneOf(name, {"read", "mapfile", "readarray", "getopts"})) {
    // An option's value may pass for a name, which only doubts too much.
    for (const std::string& target : arguments) {
      if (isVariableName(target) || (!isKnown(target) && &target == &arguments.back())) storeUnknown(target);
      if (target.starts_with('-')) storeUnknown(target.substr(target.find('a') + 1));
    }
    state_.succeeded = std::nullopt;
  } else if (name == "printf" && arguments.size() > 1 && arguments[0] == "-v") {
    storeUnknown(arguments[1]);
    const auto text = formatted(std::span(arguments).subspan(2));
    if (text && isVariableName(arguments[1])) store(arguments[1], {*text});
  } else if (name == "cd" || name == "pushd" || name == "popd") {
    const std::string target = arguments.empty() || arguments.back() == "-" ? unknown("$PWD") : arguments.back();
    const bool isWhole = target.starts_with('/') || target.starts_with(kMarkStart);
    store("PWD", {isWhole ? target : joined(valueOf("PWD", "", "$PWD"), "") + '/' + target});
  } else {
    return false;
  }
  return true;
}

bool Shell::runPrinter(const std::string& name, const Words& arguments) {
  const std::string last = arguments.empty() ? "" : arguments.back();
  const bool isOnePath =
      isKnown(last) && std::ranges::count_if(arguments, [](auto& w) { return !w.starts_with('-'); }) == 1;
  if (name == "echo") {
    const bool endsLine = arguments.empty() || arguments[0] != "-n";
    const std::string text = joined(std::span(arguments).subspan(endsLine ? 0 : 1), " ") + (endsLine ? "\n" : "");
    print(!arguments.empty() && isOneOf(arguments[0], {"-e", "-E", "-en", "-ne"}) ? unknown(substitution_) : text);
  } else if (name == "printf") {
    print(formatted(arguments).value_or(unknown(substitution_)));
  } else if (const std::string sum = joined(arguments, " ");
             name == "expr" && sum.find_first_not_of("0123456789 +-*/%()") == std::string::npos) {
    print(calculate(sum) + '\n');
    state_.succeeded = std::nullopt;
  } else if (name == "pwd") {
    print(joined(valueOf("PWD", "", "$PWD"), "") + '\n');
  } else if (isOnePath && name == "dirname") {
    // A path that was found from the script's own keeps its start, by which it is known.
    const bool goesUp = last == folder_ || last.ends_with("/..");
    const std::string parent = goesUp ? last + "/.." : std::filesystem::path(last).parent_path().string();
    print((parent.empty() ? "." : parent) + '\n');
  } else if (isOnePath && (name == "realpath" || name == "readlink") && isBesideScript(last)) {
    print(last + '\n');
  } else if (name == "seq" && !arguments.empty() && arguments.size() <= 3) {
    constexpr std::int64_t kLargest = 4096;
    const auto number = [&](std::size_t at) { return parseInteger(arguments[at]).value_or(-1); };
    const std::int64_t from = arguments.size() > 1 ? number(0) : 1;
    const std::int64_t step = arguments.size() > 2 ? number(1) : 1;
    const std::int64_t to = number(arguments.size() - 1);
    if (from < 0 || step < 1 || to < 0 || std::max(step, to) > kLargest) return false;
    std::string lines;
    for (std::int64_t at = from; at <= to; at += step) lines += fmt::format("{}\n", at);
    print(lines);
  } else {
    return false;
  }
  return true;
}

void Shell::declare(const std::string& builtin, std::vector<Node> words) {
  // All are expanded before any is assigned.
  for (Node& word : words) {
    const auto given = assignmentIn(word.text());
    if (!given || given->value.starts_with('(')) continue;
    here_ = word.place();
    const std::string target = word.text().substr(0, word.text().size() - given->value.size());
    word = {word.kind(), target + shellQuoted(expandString(given->value)), word.place()};
  }
  std::string options;
  const auto has = [&](char option) { return options.find(option) != std::string::npos; };
  const auto saved = [&] { return builtin == "export" || builtin == "readonly" || has('g') ? nullptr : locals_; };
  const auto describe = [&](const std::string& name) {
    Variable& variable = state_.variables[name];
    variable.isExported = (variable.isExported || builtin == "export" || has('x')) && !has('n');
    variable.isInteger = variable.isInteger || has('i');
    variable.hasKeys = variable.hasKeys || has('A');
    variable.isLocal = variable.isLocal || saved() != nullptr;
    if (has('g') && variable.isLocal) here_.reject(fmt::format("`{} -g` past the local {} is not read", builtin, name));
    if (has('i') && variable.items.size() == 1) store(name, Words(variable.items));
    variable.isReadOnly = variable.isReadOnly || builtin == "readonly" || has('r');
  };
  for (const Node& word : words) {
    const auto given = assignmentIn(word.text());
    if (given && has('n') && builtin != "export") {
      const std::string target = resolved(expandString(given->value));
      if (!isVariableName(target))
        word.reject(fmt::format("only a run could settle which variable {} stands for", given->name));
      if (saved() != nullptr) save(*saved(), given->name);
      state_.variables[given->name] = {.place = word.place(), .isLocal = saved() != nullptr, .refersTo = target};
      continue;
    }
    if (given) {
      describe(assign(word, saved()));
      continue;
    }
    for (const std::string& text : expand(word, Expansion::kFields)) {
      const std::string name = text.substr(0, text.find('='));
      if (text.find_first_of("-+") == 0) {
        options += text;
        if (has('+') || has('l') || has('u')) {
          word.reject(fmt::format("`{} {}` is not read; set the variable itself", builtin, withoutMarks(text)));
        }
      } else if (has('n') && builtin != "export") {
        word.reject(fmt::format("`{} -n` without its target is not read", builtin));
      } else if (!isVariableName(name)) {
        storeUnknown(name);
      } else if (!has('f') && !has('F') && !has('p')) {
        const bool isFresh = saved() != nullptr && !(saved()->contains(name) && state_.variables[name].isLocal);
        if (isFresh) save(*saved(), name);
        if (isFresh) state_.variables[name].refersTo.clear();
        if (name != text) {
          store(name, {text.substr(name.size() + 1)});
        } else if (isFresh || !state_.variables.contains(name)) {
          store(name, isFresh || has('a') ? Words{} : valueOf(name, "", '$' + name));
        }
        describe(name);
      }
    }
  }
  state_.succeeded = has('f') || has('F') || has('p') ? std::nullopt : Maybe(true);
}

std::string Shell::assign(const Node& word, Saved* saved) {
  const auto [written, subscript, appends, value] = assignmentIn(word.text()).value_or(Assignment{});
  std::string name = saved != nullptr ? written : resolved(written);
  Words items;
  const bool isArray = value.starts_with('(');
  bool hasKeys = false;
  for (const Node& item : isArray ? parseShellArray(value, word.place()) : std::vector<Node>{}) {
    hasKeys = hasKeys || (item.text().starts_with('[') && item.text().find("]=") != std::string::npos);
    for (std::string& text : expand(item, Expansion::kFields)) items.push_back(std::move(text));
  }
  here_ = word.place();
  if (!isArray) items = {expandString(value)};
  const std::string index =
      subscript.empty() ? "0" : calculate(expandString(subscript.substr(1, subscript.size() - 2)));
  if (saved != nullptr) save(*saved, name);
  if (saved != nullptr) state_.variables[name].refersTo.clear();
  const Variable old = state_.variables[name];
  Words all = isArray && !appends ? Words{} : old.items;
  const std::int64_t at = parseInteger(index).value_or(-1);
  if (hasKeys || old.hasKeys || at < 0 || at > std::ssize(all) ||
      (!subscript.empty() && std::ranges::any_of(all, dependsOnBranch))) {
    all = {unknown(fmt::format("${{{}[@]}}", name))};
  } else if (isArray) {
    all.insert(all.end(), items.begin(), items.end());
  } else {
    all.resize(std::max(all.size(), static_cast<std::size_t>(at) + 1));
    std::string& item = all[static_cast<std::size_t>(at)];
    item = !appends ? items[0] : item + (old.isInteger ? '+' + calculate(items[0]) : items[0]);
  }
  store(name, std::move(all));
  return name;
}

std::string Shell::resolved(const std::string& name) const {
  const auto found = state_.variables.find(name);
  return found == state_.variables.end() || found->second.refersTo.empty() ? name : found->second.refersTo;
}

void Shell::store(const std::string& reference, Words items) {
  const std::string name = resolved(reference);
  charge(items.size(), joined(items, "").size());
  // No attribute applies while its own value is worked out.
  if (items.size() == 1 && std::exchange(state_.variables[name].isInteger, false)) {
    items[0] = calculate(items[0]);
    state_.variables[name].isInteger = true;
  }
  Variable& variable = state_.variables[name];
  // Bash would keep the value, and drop the rest of the command.
  const bool isRefused = variable.isReadOnly && !variable.isLocal && variable.items != items;
  variable.items = isRefused ? Words{unknown('$' + name)} : std::move(items);
  variable.place = here_;
  variable.isExported = variable.isExported || state_.exportsAll;
}

void Shell::storeUnknown(const std::string& target) {
  const std::string name = target.substr(0, lengthOfName(target));
  if (!isKnown(target.substr(0, target.find('[')))) return noteUnread("which variable this sets");
  if (isVariableName(name)) store(name, {unknown('$' + name)});
}

void Shell::save(Saved& saved, const std::string& name) {
  const auto found = state_.variables.find(name);
  if (found != state_.variables.end()) charge(found->second.items.size(), joined(found->second.items, "").size());
  saved.try_emplace(name, found == state_.variables.end() ? std::nullopt : std::optional(found->second));
}

void Shell::restore(const Saved& saved) {
  for (const auto& [name, variable] : saved) {
    state_.variables.erase(name);
    if (variable) state_.variables[name] = *variable;
  }
}

void Shell::print(const std::string& text) {
  charge(text.size() / 32);
  if (state_.variables.contains(">")) store(">", {joined(state_.variables[">"].items, "") + text});
}

}  // namespace crossdock::tools
