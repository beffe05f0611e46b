#include "recipes/shell/words.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <cctype>
#include <filesystem>
#include <map>
#include <optional>
#include <string>
#include <utility>

#include "common/document/document.hpp"
#include "common/input/environment.hpp"
#include "common/input/text_file.hpp"
#include "common/text.hpp"
#include "recipes/shell/arithmetic.hpp"
#include "recipes/shell/branches.hpp"

namespace crossdock::tools {
namespace {

constexpr std::string_view kBlanks = " \t\r";
constexpr std::string_view kCommandEnds = "\n;&|()";

constexpr std::string_view kDoubt = "${decided-by-line-";

bool holdsWords(std::string_view text) { return text.starts_with("--") || text.find(' ') != std::string_view::npos; }

/// Marks each word of `text` as one that may be absent.
std::string doubted(std::string_view text, int line) {
  std::vector<std::string> words = splitList(text, ' ');
  for (std::string& word : words) {
    if (!word.empty() && !doubtOf(word)) word += fmt::format("{}{}}}", kDoubt, line);
  }
  return joined(words, " ");
}

class Splitter {
 public:
  Splitter(std::string_view text, const Place& start, bool isFile)
      : rest_(text), here_{start.source, std::max(start.line, 1)}, isFile_(isFile) {}

  std::vector<Node> all() {
    std::vector<Node> words;
    read(words);
    branches_.finish();
    return words;
  }

 private:
  void read(std::vector<Node>& words) {
    while (!rest_.empty()) {
      std::vector<Node> command = nextCommand();
      const bool skipped = branches_.isSkipped();
      const int doubt = branches_.doubtfulSince();
      const bool doubled = rest_.starts_with(";;") || rest_.starts_with("&&") || rest_.starts_with("||");
      if (branches_.takeCommand(command, take(doubled ? 2 : 1)) || skipped || command.empty()) continue;
      const std::string& name = command.front().text();
      if (name == "unset") {
        unset(command, doubt, words);
      } else if (name != "echo" && name != "printf" && (doubt > 0 || !include(command, words))) {
        for (const Node& word : command) {
          if (word.isNull()) continue;
          words.emplace_back(word.kind(), doubt > 0 ? doubted(word.text(), doubt) : word.text(), word.place());
        }
      }
    }
  }

  [[nodiscard]] std::filesystem::path folder() const { return std::filesystem::absolute(*here_.source).parent_path(); }

  /// Reads a sourced file in place, if it is in the script's folder or below. Others belong to the machine.
  bool include(const std::vector<Node>& command, std::vector<Node>& words) {
    constexpr int kMostFiles = 32;
    if (!isFile_ || command.size() != 2 || (command[0].text() != "source" && command[0].text() != ".")) return false;
    const std::string path = folder() / command[1].text();
    std::error_code ignored;
    if (!path.starts_with(folder().string()) || !std::filesystem::is_regular_file(path, ignored)) return false;
    if (++included_ > kMostFiles) command[0].reject(fmt::format("more than {} files are sourced", kMostFiles));
    const std::string text = readTextFile(path, kMaxYamlBytes);
    const std::string_view rest = std::exchange(rest_, text);
    const Place here = std::exchange(here_, Place::of(path, 1));
    read(words);
    rest_ = rest;
    here_ = here;
    return true;
  }

  void unset(const std::vector<Node>& command, int doubt, std::vector<Node>& words) {
    for (auto word = command.begin() + 1; word != command.end() && word->text() != "-f"; ++word) {
      if (!isVariableName(word->text())) continue;
      const std::string& left = assign(word->text(), "", doubt);
      words.emplace_back(Node::Kind::kString, doubt > 0 ? word->text() + '=' + left : "unset " + word->text(),
                         word->place());
    }
  }

  /// With a `doubt`, the variable may also keep its old value.
  const std::string& assign(const std::string& name, std::string value, int doubt) {
    const auto [variable, fresh] = variables_.try_emplace(name);
    const std::string& old = variable->second;
    if (doubt > 0 && (fresh || value != old)) {
      if (holdsWords(value) && value.starts_with(old) &&
          (old.empty() || old.ends_with(' ') || value[old.size()] == ' ')) {
        value = old + doubted(value.substr(old.size()), doubt);
      } else {
        value = holdsWords(old) || holdsWords(value) ? doubted(old + ' ' + value, doubt)
                                                     : fmt::format("{}{}}}", kDoubt, doubt);
      }
    }
    charge(value.size());
    return variable->second = std::move(value);
  }

  [[nodiscard]] bool at(std::string_view marks) const {
    return !rest_.empty() && marks.find(rest_.front()) != std::string_view::npos;
  }

  std::string_view take(std::size_t count) {
    const std::string_view taken = rest_.substr(0, count);
    rest_.remove_prefix(taken.size());
    here_.line += static_cast<int>(std::count(taken.begin(), taken.end(), '\n'));
    return taken;
  }

  /// Pasted text often has blanks after the backslash that continues a line.
  bool skipContinuation() {
    const std::size_t end = at("\\") ? rest_.find_first_not_of(kBlanks, 1) : 0;
    if (end == 0 || (end < rest_.size() && rest_[end] != '\n')) return false;
    take(std::min(end, rest_.size()) + 1);
    return true;
  }

  void skipBlanks() {
    do {
      take(rest_.find_first_not_of(kBlanks));
    } while (skipContinuation());
    if (at("#")) take(rest_.find('\n'));
  }

  /// Up to the mark that ends it. An assignment that yields no word is null.
  std::vector<Node> nextCommand() {
    std::vector<Node> words;
    bool counts = false;  // The next word is a loop's variable.
    for (skipBlanks(); !rest_.empty() && !at(kCommandEnds); skipBlanks()) {
      Node word = nextWord();
      if (words.empty() && branches_.takeKeyword(word)) {
        counts = word.text() == "for";
        continue;
      }
      if (std::exchange(counts, false)) assign(word.text(), "", word.place().line);
      const std::size_t equals = word.text().find('=');
      std::string name = word.text().substr(0, equals);
      const bool appends = name.ends_with('+');
      if (appends) name.pop_back();
      if (equals != std::string::npos && isVariableName(name)) {
        const bool isArray = at("(");
        const std::string value = isArray ? arrayElements() : word.text().substr(equals + 1);
        if (!branches_.isSkipped()) {
          const std::string& variable =
              assign(name, appends ? variables_[name] + value : value, branches_.doubtfulSince());
          // Flags that a variable holds count where it is used.
          const bool holdsFlags = isArray || variable.starts_with("--") || variable.find(" --") != std::string::npos;
          word = holdsFlags ? Node() : Node(Node::Kind::kString, fmt::format("{}={}", name, variable), word.place());
        }
      }
      words.push_back(std::move(word));
    }
    return words;
  }

  std::string arrayElements() {
    const Place start = here_;
    std::string elements;
    for (take(1), skipBlanks(); !at(")"); skipBlanks()) {
      if (rest_.empty()) start.reject("this array is never closed");
      if (at(kCommandEnds)) {
        take(1);
      } else {
        elements.append(" ").append(nextWord().text());
      }
    }
    take(1);
    return elements;
  }

  Node nextWord() {
    const Place start = here_;
    std::string word;
    bool inDoubleQuotes = false;
    while (!rest_.empty() && (inDoubleQuotes || (!at(kBlanks) && !at(kCommandEnds)))) {
      if (skipContinuation()) continue;
      if (at("\"")) {
        inDoubleQuotes = !inDoubleQuotes;
        take(1);
      } else if (at("'") && !inDoubleQuotes) {
        take(1);
        word += take(rest_.find('\''));
        if (take(1).empty()) start.reject("a quote is never closed");
      } else if (at("$")) {
        word += expansion();
      } else {
        word += take(at("\\") ? 2 : 1).back();
      }
    }
    if (inDoubleQuotes) start.reject("a quote is never closed");
    return {Node::Kind::kString, std::move(word), start};
  }

  /// The length of `${...}` or `$(...)`, which may nest.
  [[nodiscard]] std::size_t bracketedLength() const {
    const char open = rest_[1];
    const char close = open == '{' ? '}' : ')';
    int depth = 0;
    for (std::size_t end = 1; end < rest_.size(); ++end) {
      depth += int{rest_[end] == open} - int{rest_[end] == close};
      if (depth == 0) return end + 1;
    }
    here_.reject(fmt::format("\"${}\" is never closed", open));
  }

  /// Of all that `$(...)` can do, knows arithmetic and the usual ways to find the script's own folder.
  [[nodiscard]] std::string substitution(std::string_view whole) const {
    const auto has = [&](std::string_view part) { return whole.find(part) != std::string_view::npos; };
    if (isFile_ && has("dirname") && (has("BASH_SOURCE") || has("$0")) && !has("..") &&
        whole.find("dirname") == whole.rfind("dirname")) {
      return folder();
    }
    if (!whole.starts_with("$((") || !whole.ends_with("))")) return std::string(whole);
    const auto value = shellArithmetic(whole.substr(3, whole.size() - 5), [&](std::string_view name) {
      const auto known = variables_.find(name);
      return known == variables_.end() ? "" : known->second.substr(0, 20);
    });
    return value ? std::to_string(*value) : std::string(whole);
  }

  std::string expansion() {
    if (rest_.starts_with("$(")) return substitution(take(bracketedLength()));
    const bool braced = rest_.starts_with("${");
    const auto* nameEnd = std::find_if(rest_.begin() + (braced ? 2 : 1), rest_.end(),
                                       [](unsigned char c) { return c != '_' && std::isalnum(c) == 0; });
    const auto nameLength = static_cast<std::size_t>(nameEnd - rest_.begin());
    const std::string_view whole = take(braced ? bracketedLength() : nameLength);
    const std::string_view name = whole.substr(0, nameLength).substr(braced ? 2 : 1);
    const std::string_view suffix = braced ? whole.substr(nameLength, whole.size() - nameLength - 1) : "";

    const bool hasFallback = suffix.starts_with(":-") || suffix.starts_with(":=");
    const bool plain = suffix.empty() || suffix == "[@]" || suffix == "[*]";
    if (const auto known = variables_.find(name); known != variables_.end() && (plain || hasFallback)) {
      charge(known->second.size());
      if (plain || !known->second.empty()) return known->second;
    }
    if (!hasFallback) return std::string(whole);
    std::string fallback(suffix.substr(2));
    std::erase_if(fallback, [](char c) { return c == '"' || c == '\''; });
    return fallback;
  }

  void charge(std::size_t bytes) {
    expanded_ += bytes;
    if (expanded_ > kMaxExpandedBytes) here_.reject("variables expand to more than " + formatBytes(kMaxExpandedBytes));
  }

  std::string_view rest_;
  Place here_;
  bool isFile_;
  int included_ = 0;
  ShellBranches branches_;
  std::map<std::string, std::string, std::less<>> variables_;
  std::size_t expanded_ = 0;
};

}  // namespace

std::optional<std::string_view> doubtOf(std::string_view word) {
  const std::size_t at = word.find(kDoubt);
  if (at == std::string_view::npos) return std::nullopt;
  const std::string_view line = word.substr(at + kDoubt.size());
  return line.substr(0, line.find('}'));
}

std::vector<Node> shellWords(std::string_view text, const Place& start) { return Splitter(text, start, false).all(); }

std::vector<Node> wordsOfScript(std::string_view text, const std::string& path) {
  return Splitter(text, Place::of(path), true).all();
}

}  // namespace crossdock::tools
