#include "ops/document/shell_words.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <cctype>
#include <iterator>
#include <map>
#include <optional>
#include <string>

#include "ops/document/document.hpp"
#include "ops/input/environment.hpp"
#include "ops/text.hpp"

namespace crossdock::ops {
namespace {

constexpr std::string_view kBlanks = " \t\r";
constexpr std::string_view kCommandEnds = "\n;&|()";

class Splitter {
 public:
  Splitter(std::string_view text, const Place& start) : rest_(text), here_{start.source, std::max(start.line, 1)} {}

  std::vector<Node> all() {
    std::vector<Node> words;
    while (!rest_.empty()) {
      std::vector<Node> command = nextCommand();
      if (command.empty()) continue;
      const std::string& name = command.front().text();
      for (const char* keyword : {"if", "case", "for", "while", "until"}) {
        if (name != keyword) continue;
        command.front().reject(fmt::format(
            "what follows `{}` depends on running the script, which is never done; save the launch line that it ends "
            "up with (`bash -x` prints it), and give that file",
            name));
      }
      if (name == "unset") {
        unset(command, words);
      } else if (name != "echo" && name != "printf") {
        std::move(command.begin(), command.end(), std::back_inserter(words));
      }
    }
    return words;
  }

 private:
  void unset(const std::vector<Node>& command, std::vector<Node>& words) {
    for (auto word = command.begin() + 1; word != command.end() && word->text() != "-f"; ++word) {
      if (!isVariableName(word->text())) continue;
      variables_[word->text()].clear();
      words.emplace_back(Node::Kind::kString, "unset " + word->text(), word->place());
    }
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

  std::vector<Node> nextCommand() {
    std::vector<Node> words;
    for (skipBlanks(); !rest_.empty() && !at(kCommandEnds); skipBlanks()) {
      Node word = nextWord();
      const std::size_t equals = word.text().find('=');
      std::string name = word.text().substr(0, equals);
      const bool appends = name.ends_with('+');
      if (appends) name.pop_back();
      if (equals != std::string::npos && isVariableName(name)) {
        const bool isArray = at("(");
        const std::string value = isArray ? arrayElements() : word.text().substr(equals + 1);
        std::string& variable = variables_[name];
        if (!appends) variable.clear();
        variable += value;
        // Flags that a variable holds count where it is used.
        if (isArray || variable.starts_with("--") || variable.find(" --") != std::string::npos) continue;
        charge(variable.size());
        word = {Node::Kind::kString, fmt::format("{}={}", name, variable), word.place()};
      }
      words.push_back(std::move(word));
    }
    take(1);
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

  std::string expansion() {
    if (rest_.starts_with("$(")) return std::string(take(bracketedLength()));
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
    if (expanded_ > kMaxYamlBytes) here_.reject("variables expand to more than " + formatBytes(kMaxYamlBytes));
  }

  std::string_view rest_;
  Place here_;
  std::map<std::string, std::string, std::less<>> variables_;
  std::size_t expanded_ = 0;
};

}  // namespace

std::vector<Node> shellWords(std::string_view text, const Place& start) { return Splitter(text, start).all(); }

}  // namespace crossdock::ops
