#include "recipes/shell/syntax.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <cctype>
#include <utility>

#include "common/document/document.hpp"
#include "common/input/environment.hpp"
#include "common/text.hpp"

namespace crossdock::tools {
namespace {

class ShellParser {
 public:
  ShellParser(std::string_view text, const Place& start) : rest_(text), here_{start.source, std::max(start.line, 1)} {}

  ShellCommand script() {
    ShellCommand all = list();
    if (!rest_.empty()) unexpected();
    return all;
  }

  std::vector<Node> array() {
    const Place start = here_;
    std::vector<Node> words;
    for (take(1), skipLines(); !accept(")"); skipLines()) {
      if (rest_.empty()) start.reject("this array is never closed");
      words.push_back(word());
    }
    return words;
  }

  /// Takes a character, or all of what it opens, and returns the length of what is left.
  std::size_t piece(bool isQuoted) {
    const Nested nested(*this);
    const Place start = here_;
    const auto upTo = [&](std::string_view close, std::string_view what, const auto& step) {
      while (!accept(close)) {
        if (rest_.empty()) start.reject(fmt::format("{} is never closed", what));
        step();
      }
    };
    const auto escaped = [&] { take(at("\\") ? 2 : 1); };
    if (rest_.starts_with("$((")) {
      take(1);
      bracketed();
    } else if (accept("$(") || (!isQuoted && (accept("<(") || accept(">(")))) {
      list();
      close(")", start, "$(");
    } else if (accept("${")) {
      upTo("}", "\"${\"", [&] { piece(isQuoted); });
    } else if (accept("\"")) {
      upTo("\"", "a quote", [&] { piece(true); });
    } else if (accept("`")) {
      upTo("`", "a quote", escaped);
    } else if (!isQuoted && accept("$'")) {
      upTo("'", "a quote", escaped);
    } else if (!isQuoted && accept("'")) {
      upTo("'", "a quote", [&] { take(1); });
    } else {
      escaped();
    }
    return rest_.size();
  }

 private:
  using enum ShellCommand::Kind;
  static constexpr std::string_view kWordEnds = " \t\r\n;&|()<>";

  struct Nested {
    explicit Nested(ShellParser& parser) : depth(parser.depth_) {
      if (++depth > kMaxDocumentDepth) parser.here_.reject(fmt::format("this nests deeper than {}", kMaxDocumentDepth));
    }
    Nested(const Nested&) = delete;
    Nested& operator=(const Nested&) = delete;
    ~Nested() { --depth; }
    int& depth;
  };

  /// A here-document starts on the line after its command.
  struct AwaitedDocument {
    std::shared_ptr<HereDocument> document;
    std::string delimiter;
    bool dropsTabs;
  };

  [[nodiscard]] bool at(std::string_view marks) const {
    return !rest_.empty() && marks.find(rest_.front()) != std::string_view::npos;
  }

  std::string_view take(std::size_t count) {
    const std::string_view taken = rest_.substr(0, count);
    rest_.remove_prefix(taken.size());
    here_.line += static_cast<int>(std::ranges::count(taken, '\n'));
    return taken;
  }

  bool accept(std::string_view text) { return rest_.starts_with(text) && !take(text.size()).empty(); }

  /// As much as tells a keyword from another word.
  [[nodiscard]] std::string_view keyword() const {
    const std::string_view start = rest_.substr(0, 10);
    return start.substr(0, std::max<std::size_t>(start.find_first_of(" \t\r\n;&|()<>\\"), 1));
  }

  bool acceptKeyword(std::string_view name) { return keyword() == name && accept(name); }

  [[noreturn]] void unexpected() const {
    here_.reject(fmt::format("a shell does not expect {} here", rest_.empty() ? "the end" : inQuotes(keyword())));
  }

  void close(std::string_view name, const Place& start, std::string_view opener) {
    skipLines();
    if (rest_.empty()) start.reject(fmt::format("this `{}` is never closed", opener));
    if (!acceptKeyword(name) && !(name == ")" && accept(name))) unexpected();
  }

  /// Pasted text often has blanks after the backslash that continues a line.
  bool skipContinuation() {
    const std::size_t end = at("\\") ? rest_.find_first_not_of(" \t\r", 1) : 0;
    if (end == 0 || (end < rest_.size() && rest_[end] != '\n')) return false;
    take(std::min(end, rest_.size()) + 1);
    return true;
  }

  void skipBlanks() {
    do {
      take(rest_.find_first_not_of(" \t\r"));
    } while (skipContinuation());
    if (at("#")) take(rest_.find('\n'));
  }

  void skipLines() {
    for (skipBlanks(); accept("\n"); skipBlanks()) {
      for (const AwaitedDocument& awaited : std::exchange(awaited_, {})) {
        const Place start = here_;
        std::string body;
        while (!rest_.empty()) {
          std::string_view line = take(rest_.find('\n'));
          take(1);
          if (awaited.dropsTabs) line.remove_prefix(std::min(line.find_first_not_of('\t'), line.size()));
          if (line.substr(0, line.find_last_not_of(" \t") + 1) == awaited.delimiter) break;
          body.append(line).append("\n");
        }
        awaited.document->body = {Node::Kind::kString, std::move(body), start};
      }
    }
  }

  std::string_view bracketed() {
    const Place start = here_;
    const std::string_view from = rest_;
    int open = 0;
    do {
      if (rest_.empty()) start.reject("this `(` is never closed");
      open += int{at("(")} - int{at(")")};
      piece(true);
    } while (open > 0);
    return from.substr(0, from.size() - rest_.size());
  }

  /// Examples have words such as `<path to data>`, which are meant to be filled in and not as redirections.
  [[nodiscard]] std::size_t lengthOfPlaceholder() const {
    if (!at("<") || lengthOfName(rest_.substr(1, 1)) == 0) return 0;
    const std::size_t end = rest_.find_first_of("<>\n;|&$\"'", 1);
    return end < rest_.size() && rest_[end] == '>' && rest_[end - 1] != ' ' ? end + 1 : 0;
  }

  /// Brackets are taken as text wherever they cannot end the word, as people paste them: `--freq ([0]+[1]*3)`.
  Node word(std::string_view ends = kWordEnds) {
    const Place start = here_;
    const std::string_view from = rest_;
    const auto text = [&] { return from.substr(0, from.size() - rest_.size()); };
    while (!rest_.empty()) {
      if (const std::size_t length = lengthOfPlaceholder()) {
        take(length);
      } else if (rest_.starts_with("=\u201c-") || rest_.starts_with("=\u2018-")) {
        here_.reject("a shell does not take curly quotes; write straight ones");
      } else if (at("(") && text().ends_with('=')) {
        const Nested nested(*this);
        array();
      } else if (at("(")) {
        bracketed();
      } else if (at(ends) && !rest_.starts_with("<(") && !rest_.starts_with(">(")) {
        break;
      } else if (!skipContinuation()) {
        piece(false);
      }
    }
    if (text().empty()) unexpected();
    return {Node::Kind::kString, std::string(text()), start};
  }

  bool redirection(ShellCommand& command) {
    constexpr std::array<std::string_view, 12> kOperators{"<<<", "<<-", "&>>", "<<", ">>", "&>",
                                                          ">&",  "<&",  "<>",  ">|", "<",  ">"};
    const std::string_view number = rest_.substr(0, rest_.find_first_not_of("0123456789"));
    const std::string_view after = rest_.substr(number.size());
    const auto* how = std::ranges::find_if(kOperators, [&](std::string_view name) { return after.starts_with(name); });
    if (how == kOperators.end() || after.substr(1, 1) == "(" || lengthOfPlaceholder() > 0) return false;
    if (!number.empty() && how->starts_with('&')) return false;
    const bool isPrompt =
        command.kind == kSimple && !command.words.empty() && rest_.starts_with("> ") && *(rest_.data() - 1) == '\n';
    take(number.size() + how->size());
    skipBlanks();
    const std::string target = word().text();
    if (*how == "<<" || *how == "<<-") {
      std::string delimiter = target;
      std::erase_if(delimiter, [](char c) { return c == '\'' || c == '"' || c == '\\'; });
      command.input = std::make_shared<HereDocument>(HereDocument{Node(), delimiter == target});
      awaited_.push_back({command.input, delimiter, *how == "<<-"});
    } else if (isPrompt && (target.starts_with("--") || target.find('=') < target.find('/'))) {
      // A terminal's prompt for a continued line was pasted too.
      command.words.emplace_back(Node::Kind::kString, target, here_);
      return true;
    } else if (*how == "<<<") {
      command.input = std::make_shared<HereDocument>(HereDocument{{Node::Kind::kString, target, here_}, true, true});
    } else {
      command.targets.emplace_back(Node::Kind::kString, target, here_);
    }
    command.isSilenced = command.isSilenced || (!how->starts_with('<') && (number.empty() || number == "1"));
    return true;
  }

  [[nodiscard]] bool endsList() const {
    constexpr std::array kEnds{"then", "elif", "else", "fi", "do", "done", "esac", "}"};
    return rest_.empty() || at(");") || std::ranges::find(kEnds, keyword()) != kEnds.end();
  }

  ShellCommand list() {
    ShellCommand all{kList, here_};
    for (skipLines(); !endsList(); skipLines()) {
      all.parts.push_back(chain());
      if (accept("&")) {
        all.parts.back() = wrapped(kSubshells, std::move(all.parts.back()));
      } else if (!rest_.starts_with(";;") && !rest_.starts_with(";&")) {
        accept(";");
      }
    }
    return all;
  }

  static ShellCommand wrapped(ShellCommand::Kind kind, ShellCommand part) {
    ShellCommand whole{kind, part.place};
    whole.parts.push_back(std::move(part));
    return whole;
  }

  ShellCommand chain() {
    ShellCommand all = wrapped(kChain, pipeline());
    while (rest_.starts_with("&&") || rest_.starts_with("||")) {
      all.words.emplace_back(take(2));
      skipLines();
      all.parts.push_back(pipeline());
    }
    return all.words.empty() ? std::move(all.parts.front()) : std::move(all);
  }

  ShellCommand pipeline() {
    if (acceptKeyword("time")) skipBlanks();
    const bool isNegated = acceptKeyword("!");
    ShellCommand all = wrapped(kSubshells, command());
    while (!rest_.starts_with("||") && (accept("|&") || accept("|"))) {
      skipLines();
      all.parts.push_back(command());
    }
    ShellCommand result = all.parts.size() == 1 ? std::move(all.parts.front()) : std::move(all);
    return isNegated ? wrapped(kNot, std::move(result)) : std::move(result);
  }

  ShellCommand command() {
    const Nested nested(*this);
    skipBlanks();
    const Place start = here_;
    ShellCommand result{kSimple, start};
    if (rest_.starts_with("((")) {
      result = {kArithmetic, start, {Node(Node::Kind::kString, std::string(bracketed()), start)}};
    } else if (accept("(")) {
      result = wrapped(kSubshells, list());
      close(")", start, "(");
    } else if (acceptKeyword("{")) {
      result = list();
      close("}", start, "{");
    } else if (acceptKeyword("[[")) {
      result = test(start);
    } else if (acceptKeyword("if")) {
      result = conditional(start);
    } else if (acceptKeyword("case")) {
      result = choice(start);
    } else if (acceptKeyword("for")) {
      result = forLoop(start);
    } else if (const bool until = acceptKeyword("until"); until || acceptKeyword("while")) {
      result = wrapped(kWhile, until ? wrapped(kNot, list()) : list());
      result.parts.push_back(loopBody(start, until ? "until" : "while"));
    } else if (acceptKeyword("function") || startsFunction()) {
      skipBlanks();
      result = {kFunction, start, {Node(take(rest_.find_first_of(kWordEnds)))}};
      take(rest_.find_first_not_of(" \t"));
      if (startsFunction()) take(rest_.find(')') + 1);
      skipLines();
      result.parts.push_back(command());
    } else if (rest_.empty() || at(";|)\n") || (at("&") && !rest_.starts_with("&>"))) {
      unexpected();
    }
    for (skipBlanks();; skipBlanks()) {
      if (redirection(result)) continue;
      if (result.kind != kSimple || rest_.empty() || at("\n;&|)")) return result;
      result.words.push_back(word());
    }
  }

  /// A name, if any, and empty brackets.
  [[nodiscard]] bool startsFunction() const {
    std::size_t at = rest_.find_first_of(" \t\r\n;&|()<>=$\"'");
    for (const char bracket : {'(', ')'}) {
      at = rest_.find_first_not_of(" \t", at);
      if (at >= rest_.size() || rest_[at++] != bracket) return false;
    }
    return true;
  }

  ShellCommand test(const Place& start) {
    ShellCommand result{kTest, start};
    for (skipLines(); !acceptKeyword("]]"); skipLines()) {
      if (rest_.empty()) start.reject("this `[[` is never closed");
      if (!result.words.empty() && result.words.back().text() == "=~") {
        result.words.push_back(word(" \t\n)"));
      } else {
        result.words.push_back(at("&|") ? Node(take(2)) : at("()<>") ? Node(take(1)) : word());
      }
    }
    return result;
  }

  ShellCommand conditional(const Place& start) {
    ShellCommand result{kIf, start};
    do {
      result.parts.push_back(list());
      close("then", start, "if");
      result.parts.push_back(list());
    } while (acceptKeyword("elif"));
    if (acceptKeyword("else")) result.parts.push_back(list());
    close("fi", start, "if");
    return result;
  }

  ShellCommand choice(const Place& start) {
    skipBlanks();
    ShellCommand result{kCase, start, {word()}};
    close("in", start, "case");
    for (skipLines(); !rest_.empty() && !endsList(); skipLines()) {
      std::vector<Node> patterns;
      accept("(");
      do {
        skipBlanks();
        patterns.push_back(word());
        skipBlanks();
      } while (accept("|"));
      close(")", start, "case");
      result.parts.emplace_back(list()).words = std::move(patterns);
      if (rest_.starts_with(";&") || rest_.starts_with(";;&")) here_.reject("a `case` that falls through is not read");
      accept(";;");
    }
    close("esac", start, "case");
    return result;
  }

  ShellCommand loopBody(const Place& start, std::string_view opener) {
    skipBlanks();
    accept(";");
    close("do", start, opener);
    ShellCommand body = list();
    close("done", start, opener);
    return body;
  }

  ShellCommand forLoop(const Place& start) {
    skipBlanks();
    if (rest_.starts_with("((")) {
      const std::string_view head = bracketed();
      const std::vector<std::string> steps = splitList(head.substr(2, head.size() - 4), ';');
      if (steps.size() != 3) start.reject("this `for` needs three expressions");
      const auto step = [&](std::size_t at) {
        return ShellCommand{
            kArithmetic, start, {{Node::Kind::kString, trimmed(steps[at]).empty() ? "1" : steps[at], start}}};
      };
      ShellCommand loop = wrapped(kWhile, step(1));
      loop.parts.push_back(loopBody(start, "for"));
      loop.parts.push_back(step(2));
      ShellCommand both = wrapped(kList, step(0));
      both.parts.push_back(std::move(loop));
      return both;
    }
    ShellCommand result{kFor, start, {word()}};
    skipLines();
    if (acceptKeyword("in")) {
      for (skipBlanks(); !rest_.empty() && !at(";\n"); skipBlanks()) result.words.push_back(word());
    } else {
      result.words.emplace_back(Node::Kind::kString, "\"$@\"", start);
    }
    result.parts.push_back(loopBody(start, "for"));
    return result;
  }

  std::string_view rest_;
  Place here_;
  int depth_ = 0;
  std::vector<AwaitedDocument> awaited_;
};

}  // namespace

ShellCommand parseShell(std::string_view text, const Place& start) { return ShellParser(text, start).script(); }

std::vector<Node> parseShellArray(std::string_view text, const Place& start) {
  return ShellParser(text, start).array();
}

std::size_t lengthOfExpansion(std::string_view text, const Place& start, bool isQuoted) {
  return text.size() - ShellParser(text, start).piece(isQuoted);
}

std::size_t lengthOfName(std::string_view text) {
  const auto* end = std::ranges::find_if(text, [](unsigned char c) { return c != '_' && std::isalnum(c) == 0; });
  return static_cast<std::size_t>(end - text.begin());
}

}  // namespace crossdock::tools
