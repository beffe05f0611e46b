// Written out because JSON libraries drop what is needed here: a number's digits, a value's line, and NaN.

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <map>

#include "common/document/document.hpp"
#include "common/input/text_file.hpp"
#include "common/text.hpp"

namespace crossdock::tools {
namespace {

using Kind = Node::Kind;

void appendUtf8(std::string& text, char32_t code) {
  constexpr std::array<unsigned, 4> kLeads{0x00, 0xc0, 0xe0, 0xf0};
  int tail = int{code >= 0x80} + int{code >= 0x800} + int{code >= 0x10000};
  text += static_cast<char>(kLeads[tail] | code >> (6 * tail));
  while (tail-- > 0) text += static_cast<char>(0x80 | (code >> (6 * tail) & 0x3f));
}

class JsonReader {
 public:
  JsonReader(std::string_view text, const Place& start, bool allowsRepeats)
      : rest_(text), here_{start.source, std::max(start.line, 1)}, allowsRepeats_(allowsRepeats) {}

  Node document() {
    Node root = value(0);
    skipBlanks();
    if (!rest_.empty()) unexpected("the end");
    return root;
  }

 private:
  [[noreturn]] void unexpected(std::string_view wanted) const {
    // Only one character is shown, since what follows may be a secret.
    here_.reject(fmt::format("this is not JSON: expected {}, found {}", wanted,
                             rest_.empty() ? "the end" : inQuotes(rest_.substr(0, 1))));
  }

  std::string_view take(std::size_t count) {
    const std::string_view taken = rest_.substr(0, count);
    rest_.remove_prefix(taken.size());
    here_.line += static_cast<int>(std::count(taken.begin(), taken.end(), '\n'));
    return taken;
  }

  void skipBlanks() {
    while (true) {
      take(rest_.find_first_not_of(" \t\r\n"));
      if (rest_.starts_with("//")) {
        take(rest_.find('\n'));
      } else if (const std::size_t end = rest_.starts_with("/*") ? rest_.find("*/", 2) : std::string_view::npos;
                 end != std::string_view::npos) {
        take(end + 2);
      } else {
        return;
      }
    }
  }

  bool accept(char mark) {
    skipBlanks();
    return rest_.starts_with(mark) && !take(1).empty();
  }

  Node value(int depth) {
    skipBlanks();
    if (depth > kMaxDocumentDepth) here_.reject(fmt::format("values nest deeper than {} levels", kMaxDocumentDepth));
    if (++nodes_ > kMaxJsonNodes) here_.reject(fmt::format("there are more than {} values", kMaxJsonNodes));
    if (accept('{')) return collection(Kind::kMap, '}', depth);
    if (accept('[')) return collection(Kind::kList, ']', depth);
    if (accept('"')) return {Kind::kString, string(), here_};

    const std::string_view word = rest_.substr(0, rest_.find_first_of(" \t\r\n,]}/"));
    const Kind kind = word == "null" ? Kind::kNull : word == "true" || word == "false" ? Kind::kBoolean : Kind::kNumber;
    if (kind == Kind::kNumber && !isNumber(word)) unexpected("a value");
    take(word.size());
    return {kind, std::string(kind == Kind::kNull ? "" : word), here_};
  }

  static bool isNumber(std::string_view word) {
    double ignored = 0;
    const auto [end, failure] = std::from_chars(word.data(), word.data() + word.size(), ignored);
    return failure != std::errc::invalid_argument && end == word.data() + word.size();
  }

  Node collection(Kind kind, char closer, int depth) {
    Node result(kind, "", here_);
    struct Seen {
      int line;
      std::size_t index;
    };
    std::map<std::string, Seen> seen;
    while (!accept(closer)) {
      std::string key;
      std::size_t index = result.children().size();
      if (kind == Kind::kMap) {
        if (!accept('"')) unexpected("a name in double quotes");
        key = string();
        const auto [first, fresh] = seen.emplace(key, Seen{here_.line, index});
        if (!fresh && !allowsRepeats_) {
          here_.reject(fmt::format("{} was already given on line {}; keep one", inQuotes(key), first->second.line));
        }
        index = first->second.index;
        if (!accept(':')) unexpected("a colon");
      }
      result.add(value(depth + 1), std::move(key));
      if (index + 1 < result.children().size()) {
        result.children()[index] = std::move(result.children().back());
        result.children().pop_back();
      }
      if (!accept(',') && !rest_.starts_with(closer)) unexpected(fmt::format("a comma or \"{}\"", closer));
    }
    return result;
  }

  /// Reads on from an opening quote.
  std::string string() {
    constexpr std::string_view kEscapes = "\"\\/bfnrt";
    constexpr std::string_view kMeanings = "\"\\/\b\f\n\r\t";
    std::string text;
    while (true) {
      text += take(rest_.find_first_of("\"\\\n"));
      if (rest_.empty() || rest_.starts_with('\n')) here_.reject("this is not JSON: a quote is never closed");
      if (take(1) == "\"") return text;
      if (rest_.starts_with('u')) {
        appendUtf8(text, codePoint());
        continue;
      }
      const std::size_t escape = rest_.empty() ? std::string_view::npos : kEscapes.find(rest_.front());
      if (escape == std::string_view::npos) unexpected("an escape after the backslash");
      text += kMeanings[escape];
      take(1);
    }
  }

  char32_t codePoint() {
    const auto unit = [&](std::size_t at) -> char32_t {
      const std::string_view digits = rest_.substr(at, 4);
      unsigned code = 0;
      if (std::from_chars(digits.data(), digits.data() + digits.size(), code, 16).ptr - digits.data() != 4) {
        here_.reject("this is not JSON: \\u needs four hexadecimal digits");
      }
      take(at + 4);
      return code;
    };
    const char32_t high = unit(1);
    if ((high & 0xf800) != 0xd800) return high;
    const char32_t low = (high & 0xfc00) == 0xd800 && rest_.starts_with("\\u") ? unit(2) : 0;
    return (low & 0xfc00) == 0xdc00 ? 0x10000 + ((high & 0x3ff) << 10 | (low & 0x3ff)) : U'\ufffd';
  }

  std::string_view rest_;
  Place here_;
  bool allowsRepeats_;
  std::size_t nodes_ = 0;
};

}  // namespace

Node parseJson(std::string_view text, const Place& start) { return JsonReader(text, start, false).document(); }

Node parsePythonsJson(std::string_view text, const Place& start) { return JsonReader(text, start, true).document(); }

Node readJson(const std::string& path) { return parseJson(readTextFile(path, kMaxJsonBytes), Place::of(path)); }

}  // namespace crossdock::tools
