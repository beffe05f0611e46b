#include <fnmatch.h>

#include <algorithm>

#include "common/document/document.hpp"
#include "common/text.hpp"
#include "recipes/shell/shell.hpp"

namespace crossdock::tools {
namespace {

/// Where an operator first stands outside brackets, or the end.
std::size_t placeOfOperator(std::span<const std::string> words, std::string_view name) {
  int open = 0;
  for (std::size_t at = 0; at + 1 < words.size(); ++at) {
    open += int{words[at] == "("} - int{words[at] == ")"};
    if (open == 0 && at > 0 && words[at] == name) return at;
  }
  return words.size();
}

Shell::Maybe compareNumbers(const std::string& left, const std::string& how, const std::string& right) {
  const auto a = parseInteger(left);
  const auto b = parseInteger(right);
  if (!a || !b) return std::nullopt;
  if (how == "-eq" || how == "-ne") return (*a == *b) == (how == "-eq");
  if (how == "-lt" || how == "-ge") return (*a < *b) == (how == "-lt");
  if (how == "-gt" || how == "-le") return (*a > *b) == (how == "-gt");
  return std::nullopt;
}

}  // namespace

Shell::Maybe Shell::test(std::span<const std::string> words, bool hasPatterns) {
  if (words.empty()) return false;
  // Outside `[[`, a word that may be absent changes the meaning of the others.
  if (std::ssize(words) > kMaxDocumentDepth || (!hasPatterns && std::ranges::any_of(words, dependsOnBranch))) {
    return std::nullopt;
  }
  const auto part = [&](std::span<const std::string> some) { return test(some, hasPatterns); };
  if (const std::size_t at = placeOfOperator(words, hasPatterns ? "||" : "-o"); at < words.size()) {
    return either(part(words.first(at)), part(words.subspan(at + 1)));
  }
  if (const std::size_t at = placeOfOperator(words, hasPatterns ? "&&" : "-a"); at < words.size()) {
    return negation(either(negation(part(words.first(at))), negation(part(words.subspan(at + 1)))));
  }
  if (words.size() == 1) return negation(isEmpty(words[0]));
  if (words[0] == "!") return negation(part(words.subspan(1)));
  if (words[0] == "(" && words.back() == ")") return part(words.subspan(1, words.size() - 2));
  if (words.size() == 2) {
    if (words[0] == "-z") return isEmpty(words[1]);
    if (words[0] == "-n") return negation(isEmpty(words[1]));
    std::error_code ignored;
    const bool exists = (words[0] == "-f" || words[0] == "-e" || words[0] == "-r") && isBesideScript(words[1]) &&
                        std::filesystem::is_regular_file(words[1], ignored);
    return exists ? Maybe(true) : std::nullopt;
  }
  if (words.size() != 3) return std::nullopt;
  const std::string& how = words[1];
  if (how == "=" || how == "==" || how == "!=") {
    Maybe same = isKnown(words[0] + words[2]) ? Maybe(words[0] == words[2]) : std::nullopt;
    if (hasPatterns) same = matches(words[0], words[2]);
    return how == "!=" ? negation(same) : same;
  }
  if (how == "=~") {
    const bool isPlain = isKnown(words[0] + words[2]) && words[2].find_first_of(".*+?^$|\\()[]{}") == std::string::npos;
    return isPlain ? matches(words[0], '*' + words[2] + '*') : std::nullopt;
  }
  if (!hasPatterns || !how.starts_with('-')) return compareNumbers(words[0], how, words[2]);
  return compareNumbers(calculate(words[0]), how, calculate(words[2]));
}

Shell::Maybe Shell::isEmpty(const std::string& text) {
  if (text.empty() || isOnly(Doubt::Kind::kOutside, text)) {
    ++presumptions_;
    return true;
  }
  return text.starts_with(kMarkStart) || dependsOnBranch(text) ? std::nullopt : Maybe(false);
}

Shell::Maybe Shell::matches(const std::string& text, const std::string& pattern) {
  if (pattern == "*") return true;
  // Brackets are Bash's extended patterns.
  if (!isKnown(text + pattern) || pattern.find('(') != std::string::npos) return std::nullopt;
  charge(1 + text.size() * pattern.size() / 256);
  return fnmatch(pattern.c_str(), text.c_str(), 0) == 0;
}

}  // namespace crossdock::tools
