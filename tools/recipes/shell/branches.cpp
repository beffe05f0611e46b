#include "recipes/shell/branches.hpp"

#include <fmt/core.h>
#include <fnmatch.h>

#include <algorithm>

#include "common/document/document.hpp"
#include "common/text.hpp"

namespace crossdock::tools {
namespace {

using Maybe = std::optional<bool>;

Maybe negation(Maybe value) { return value ? Maybe(!*value) : std::nullopt; }

Maybe either(Maybe a, Maybe b) {
  if (a == true || b == true) return true;
  return a && b ? Maybe(false) : std::nullopt;
}

Maybe both(Maybe a, Maybe b) { return negation(either(negation(a), negation(b))); }

bool isResolved(std::string_view text) { return text.find_first_of("$`") == std::string_view::npos; }

Maybe comparison(const std::string& left, const std::string& how, const std::string& right) {
  // Whether these make a pattern depends on quotes, which are gone by now.
  if (right.find_first_of("*?[") != std::string::npos) return std::nullopt;
  if (how == "=" || how == "==" || how == "!=") return (left == right) == (how != "!=");
  const auto a = parseInteger(left);
  const auto b = parseInteger(right);
  if (!a || !b) return std::nullopt;
  if (how == "-eq" || how == "-ne") return (*a == *b) == (how == "-eq");
  if (how == "-lt" || how == "-ge") return (*a < *b) == (how == "-lt");
  if (how == "-gt" || how == "-le") return (*a > *b) == (how == "-gt");
  return std::nullopt;
}

bool isTest(std::span<const Node> command) {
  if (command.empty()) return false;
  const std::string& first = command.front().text();
  return first == "[" || first == "[[" || first == "test" || command.back().text() == "]]";
}

bool asksSomething(std::string_view program) {
  return program == "grep" || program == "which" || program == "command" || program == "type" || program == "!" ||
         !isResolved(program);
}

/// Known only for one comparison of known values.
Maybe outcomeOfTest(std::span<const Node> command) {
  const auto resolved = [](const Node& word) { return isResolved(word.text()); };
  if (command.size() < 3 || !std::all_of(command.begin(), command.end(), resolved)) return std::nullopt;
  const std::string brackets = command.front().text() + command.back().text();
  const bool bracketed = brackets == "[]" || brackets == "[[]]";
  if (!bracketed && command.front().text() != "test") return std::nullopt;
  const auto words = command.subspan(1, command.size() - (bracketed ? 2 : 1));
  if (words.size() == 3) return comparison(words[0].text(), words[1].text(), words[2].text());
  if (words.size() != 2 || (words[0].text() != "-z" && words[0].text() != "-n")) return std::nullopt;
  return words[1].text().empty() == (words[0].text() == "-z");
}

}  // namespace

void ShellBranches::Block::enter(Maybe holds) {
  runs = both(negation(taken), holds);
  taken = either(taken, holds);
  part = Part::kBody;
}

void ShellBranches::Block::awaitPattern() {
  part = Part::kPattern;
  condition = false;
}

ShellBranches::Block& ShellBranches::innermost(const Node& keyword, std::string_view openers) {
  if (open_.empty() || openers.find(open_.back().opener.text()) == std::string_view::npos) {
    keyword.reject(fmt::format("this `{}` belongs to no `{}`", keyword.text(), openers.substr(0, openers.find(' '))));
  }
  return open_.back();
}

bool ShellBranches::takeKeyword(const Node& word) {
  constexpr std::string_view kLoops = "for while until";
  const std::string& name = word.text();
  const bool isLoop = name == "for" || name == "while" || name == "until";
  if (!open_.empty() && open_.back().part == Part::kPattern && name != "esac") return false;
  // Other braces change nothing, and need not match, as in a here-document.
  const bool isGuardedGroup = name == "{" && guard_ != true;
  if (name == "}" && !open_.empty() && open_.back().opener.text() == "{") {
    open_.pop_back();
  } else if (name == "if" || name == "case" || isLoop || isGuardedGroup) {
    if (std::ssize(open_) == kMaxDocumentDepth)
      word.reject(fmt::format("blocks nest deeper than {}", kMaxDocumentDepth));
    // What guards a block guards all of it: as if an earlier branch were taken otherwise.
    open_.push_back({.opener = word,
                     .part = name == "if"                      ? Part::kCondition
                             : name == "case" || name == "for" ? Part::kHead
                                                               : Part::kBody,
                     .runs = isLoop ? std::nullopt : guard_,
                     .taken = negation(guard_)});
    guard_ = true;
  } else if (name == "elif") {
    Block& block = innermost(word, "if");
    block.runs = negation(block.taken);
    block.part = Part::kCondition;
    block.tests = 0;
  } else if (name == "then") {
    Block& block = innermost(word, "if");
    block.enter(block.tests == 1 ? block.condition : std::nullopt);
  } else if (name == "else") {
    innermost(word, "if").enter(true);
  } else if (name == "do") {
    innermost(word, kLoops).part = Part::kBody;
  } else if (name == "fi" || name == "esac" || name == "done") {
    innermost(word, name == "fi" ? "if" : name == "esac" ? "case" : kLoops);
    open_.pop_back();
  } else {
    return name == "{";
  }
  return true;
}

bool ShellBranches::takeCaseWords(Block& block, std::span<const Node> words, std::string_view end) {
  if (block.part == Part::kBody) {
    if (end == ";;") block.awaitPattern();
    return false;
  }
  if (block.part == Part::kHead && !words.empty()) {
    block.subject = words.front().text();
    block.awaitPattern();
    words = words.subspan(std::min<std::size_t>(2, words.size()));
  }
  for (const Node& pattern : words) {
    const bool known = isResolved(block.subject) && isResolved(pattern.text());
    const bool matches = fnmatch(pattern.text().c_str(), block.subject.c_str(), 0) == 0;
    block.condition = either(block.condition, known || pattern.text() == "*" ? Maybe(matches) : std::nullopt);
  }
  if (end == ")") block.enter(block.condition);
  return true;
}

bool ShellBranches::takeCommand(std::span<const Node> words, std::string_view end) {
  Block* block = open_.empty() ? nullptr : &open_.back();
  if (block != nullptr && block->opener.text() == "case" && takeCaseWords(*block, words, end)) return true;
  if (words.empty()) return false;
  if (block != nullptr && block->part == Part::kHead) return true;
  const bool steers = isTest(words);
  const Maybe outcome = outcomeOfTest(words);
  if (block != nullptr && block->part == Part::kCondition) {
    block->condition = outcome;
    ++block->tests;
  } else if (end != "&&" && end != "||") {
    guard_ = true;
  } else if (guard_ != true) {
    guard_ = std::nullopt;
  } else if (steers || end == "||" || asksSomething(words.front().text())) {
    // Other commands are taken to succeed, as in `cd somewhere && torchrun`, but what follows `||` may well run.
    guard_ = end == "&&" ? outcome : negation(outcome);
    guardLine_ = words.front().place().line;
  }
  return steers;
}

void ShellBranches::finish() const {
  if (!open_.empty()) open_.back().opener.reject(fmt::format("this `{}` is never closed", open_.back().opener.text()));
}

bool ShellBranches::isSkipped() const {
  return guard_ == false ||
         std::any_of(open_.begin(), open_.end(), [](const Block& each) { return each.runs == false; });
}

int ShellBranches::doubtfulSince() const {
  const auto doubtful = std::find_if(open_.begin(), open_.end(), [](const Block& each) { return !each.runs; });
  return doubtful != open_.end() ? doubtful->opener.place().line : guard_ ? 0 : guardLine_;
}

}  // namespace crossdock::tools
