#include <fmt/core.h>

#include <algorithm>
#include <utility>

#include "common/document/document.hpp"
#include "common/input/environment.hpp"
#include "common/input/text_file.hpp"
#include "common/text.hpp"
#include "recipes/shell/shell.hpp"

namespace crossdock::tools {
namespace {

constexpr int kMostScriptFiles = 32;

bool isShellName(std::string_view word) {
  const std::string_view name = word.substr(word.rfind('/') + 1);
  return name == "bash" || name == "sh" || name == "zsh";
}

bool isScriptName(std::string_view word) {
  return word.ends_with(".sh") || word.ends_with(".bash") || word.ends_with(".slurm") || word.ends_with(".sbatch");
}

/// What comes before it may hold a secret.
std::string quotedFileName(std::string_view path) {
  const std::string text = withoutMarks(path);
  return inQuotes(text.substr(text.rfind('/') + 1));
}

bool isRegularFile(const std::filesystem::path& path) {
  std::error_code ignored;
  return std::filesystem::is_regular_file(path, ignored);
}

}  // namespace

void Shell::start(std::span<const Node> words, const Node& input) {
  if (words.size() == 3 && words[2].text() == "import torch_npu") {
    state_.succeeded = false;
    return note("this asks for Ascend's NPUs, and the job is taken to run on GPUs");
  }
  bool startsScripts = false;
  bool afterShell = false;
  bool isUnreadScript = false;
  std::size_t afterOptions = words.size();
  const auto following = [&](std::size_t from) {
    Words arguments;
    for (; from < words.size(); ++from) arguments.push_back(words[from].text());
    return arguments;
  };
  for (std::size_t at = 0; at < words.size(); ++at) {
    const std::string& text = words[at].text();
    if (afterShell && (text == "-s" || text == "--")) afterOptions = at + 1;
    if (afterShell && text.starts_with('-') && !text.starts_with("--") && text.ends_with('c') &&
        at + 1 < words.size()) {
      const Node& line = words[at + 1];
      return runChild(words.first(at), following(at + 3), [&] { runText(line.text(), line.place()); });
    }
    if ((at == 0 || startsScripts) && isScriptName(text)) {
      // As `ssh` takes a command.
      if (at > 0 && !afterShell && text.find(' ') != std::string::npos) {
        return runChild(words.first(at), {}, [&] { runText(joined(following(at), " "), words[at].place()); });
      }
      if (const auto path = locate(text)) {
        return runChild(words.first(at), following(at + 1), [&] {
          store("0", {*path});
          runFile(*path);
        });
      }
      isUnreadScript = true;
      note(fmt::format("{} is not found, so what it starts is not seen", quotedFileName(text)));
    }
    afterShell = isShellName(text) || (afterShell && text.starts_with('-'));
    startsScripts = startsScripts || afterShell || text == "sbatch" || text == "srun" || text == "ssh";
  }
  // A here-document that is written to a file is taken to be started later.
  const std::string& code = input.text();
  if (!input.isNull() && (startsScripts || code.starts_with("#!/bin/") || code.starts_with("#!/usr/bin/env bash"))) {
    return runChild(words.first(afterOptions), following(afterOptions), [&] { runText(code, input.place()); });
  }
  state_.succeeded = std::nullopt;
  print(words.size() == 1 && words[0].text() == "cat" && !input.isNull() ? code : unknown(substitution_));
  if (std::ranges::all_of(words,
                          [](const Node& word) { return word.text().find_first_of("-=\xe2") == std::string::npos; })) {
    return;
  }
  Invocation& invocation =
      script_.invocations.emplace_back(Invocation{.words = starter_, .isUnreadScript = isUnreadScript});
  invocation.words.insert(invocation.words.end(), words.begin(), words.end());
  for (const Node& word : invocation.words) charge(4, word.text().size());
  for (const auto& [name, variable] : snapshot().variables) {
    const std::string value = joined(variable.items, " ");
    if (!isVariableName(name) || (!variable.isExported && !variable.items.empty())) continue;
    // It only passes on what the script was given.
    if (isOnly(Doubt::Kind::kOutside, value)) continue;
    charge(4, name.size() + value.size());
    invocation.variables.add({variable.items.empty() ? Node::Kind::kNull : Node::Kind::kString, value, variable.place},
                             name);
  }
}

void Shell::runChild(std::span<const Node> starter, const Words& arguments, const Action& body) {
  const std::size_t outerWords = starter_.size();
  starter_.insert(starter_.end(), starter.begin(), starter.end());
  Saved* const outerLocals = std::exchange(locals_, nullptr);
  subshell([&] {
    std::erase_if(state_.variables, [](const auto& each) {
      return each.second.items.size() > (each.second.isExported || each.first == "PWD" || each.first == "0" ? 1 : 0);
    });
    for (auto& [name, variable] : state_.variables) variable = {variable.items, variable.place, variable.isExported};
    for (auto& [name, function] : state_.functions) function.mayBeAbsent = true;
    state_.exportsAll = false;
    for (const Node& word : starter) {
      if (word.text() == "sbatch") storeSlurmNodes(unknown("$SLURM_NNODES"));
      // As after `env`.
      const std::string name = word.text().substr(0, word.text().find('='));
      if (name == word.text() || !isVariableName(name)) continue;
      store(name, {word.text().substr(name.size() + 1)});
      state_.variables[name].isExported = true;
    }
    store("@", arguments);
    body();
    if (!state_.isReached && !exited_ && state_.failure) script_.failure = state_.failure;
  });
  locals_ = outerLocals;
  starter_.resize(outerWords);
  state_.succeeded = std::nullopt;
  print(unknown(substitution_));
}

void Shell::storeSlurmNodes(const std::string& count) {
  for (const char* name : {"SLURM_NNODES", "SLURM_JOB_NUM_NODES"}) state_.variables[name] = {{count}, here_, true};
}

void Shell::source(const Words& arguments) {
  const std::string name = arguments.empty() ? "" : arguments[0];
  if (const auto doubt = doubtOf(name); doubt && dependsOnBranch(name)) {
    for (const std::string& choice : splitList(withoutMarks(joined(arguments, " ")), ' ')) {
      if (locate(choice)) here_.reject(fmt::format("which file is sourced depends on {}", doubt->cause));
    }
  }
  const std::optional<std::string> path = locate(name);
  if (!path) {
    state_.succeeded = std::nullopt;
    return noteUnread(quotedFileName(name));
  }
  Saved saved;
  if (arguments.size() > 1) {
    save(saved, "@");
    store("@", {arguments.begin() + 1, arguments.end()});
  }
  catching(returned_, [&] { runFile(*path); });
  restore(saved);
}

void Shell::runFile(const std::string& path) {
  if (++files_ > kMostScriptFiles) here_.reject(fmt::format("more than {} files are sourced", kMostScriptFiles));
  Saved saved;
  save(saved, "BASH_SOURCE");
  store("BASH_SOURCE", {path});
  runText(readTextFile(path, kMaxYamlBytes), Place::of(std::filesystem::path(path).lexically_normal(), 1));
  restore(saved);
}

bool Shell::isBesideScript(std::string_view path) const {
  return !folder_.empty() && isKnown(path) && (path == folder_ || path.starts_with((folder_ / "").string()));
}

std::optional<std::string> Shell::locate(std::string path) {
  constexpr std::size_t kLongestPath = 1024;
  if (folder_.empty() || path.empty() || path.size() > kLongestPath || dependsOnBranch(path)) return std::nullopt;
  const bool isRelative = isKnown(path) && path.find_first_of("/~") != 0;
  if (isRelative && state_.variables.contains("PWD")) {
    const std::string whole = joined(state_.variables["PWD"].items, "") + '/' + path;
    if (isBesideScript(whole)) path = whole;
  }
  if (isBesideScript(path)) return isRegularFile(path) ? std::optional(path) : std::nullopt;

  // The working folder and the checkout's place are not known, so the path's end is sought around the script.
  std::string_view end = std::string_view(path).substr(path.rfind(kMarkEnd) + 1);
  for (bool isWhole = isRelative; isWhole || std::ranges::count(end, '/') > 1; isWhole = false) {
    if (!isWhole) end.remove_prefix(end.find('/') + 1);
    std::filesystem::path base = folder_;
    for (auto above = folder_; above.has_relative_path(); above = above.parent_path(), base /= "..") {
      charge(64);
      if (end.starts_with('/') || !isRegularFile(base / end)) continue;
      const std::string found = (above / end).lexically_normal();
      if (!isWhole && found != path) note(fmt::format("{} is read for the file that this names", found));
      return base / end;
    }
  }
  return std::nullopt;
}

void Shell::noteUnread(std::string_view what) {
  script_.hasUnreadCode = true;
  note(fmt::format("{} is not known here, and may change the variables that follow", what));
}

void Shell::note(std::string_view text) {
  constexpr std::size_t kMostScriptNotes = 20;
  const std::string line = fmt::format("{}: {}", here_.describe(), text);
  if (script_.notes.size() < kMostScriptNotes && std::ranges::count(script_.notes, line) == 0)
    script_.notes.push_back(line);
}

}  // namespace crossdock::tools
