#include "recipes/shell/arithmetic.hpp"

#include <algorithm>
#include <cctype>
#include <cstdlib>

#include "common/document/document.hpp"
#include "common/text.hpp"

namespace crossdock::tools {
namespace {

struct Calculator {
  std::string_view rest;
  const std::function<std::string(std::string_view)>& valueOf;
  bool known = true;

  /// The next character if it is one of `marks`, or else 0.
  char accept(std::string_view marks) {
    rest = trimmed(rest);
    if (rest.empty() || marks.find(rest.front()) == std::string_view::npos) return 0;
    const char mark = rest.front();
    rest.remove_prefix(1);
    return mark;
  }

  std::int64_t require(bool holds, std::int64_t value) {
    known = known && holds && std::abs(value) < (std::int64_t{1} << 31);
    return known ? value : 1;
  }

  std::int64_t operand(int depth) {
    if (depth < kMaxDocumentDepth && accept("(") != 0) {
      const std::int64_t inner = sum(depth + 1);
      return require(accept(")") != 0, inner);
    }
    const bool braced = accept("$") != 0 && accept("{") != 0;
    const auto* end = std::ranges::find_if(rest, [](unsigned char c) { return c != '_' && std::isalnum(c) == 0; });
    const std::string_view word(rest.begin(), end);
    rest.remove_prefix(word.size());
    const std::string text = parseInteger(word) ? std::string(word) : valueOf(word);
    const bool isDecimal = !text.empty() && text.size() <= 10 && (text == "0" || text.front() != '0') &&
                           text.find_first_not_of("0123456789") == std::string::npos;
    return require(isDecimal && (!braced || accept("}") != 0), isDecimal ? std::stoll(text) : 1);
  }

  std::int64_t product(int depth) {
    std::int64_t value = operand(depth);
    while (const char mark = accept("*/%")) {
      const std::int64_t other = operand(depth);
      value = mark == '*' ? require(true, value * other)
                          : require(other != 0, other == 0    ? 0
                                                : mark == '/' ? value / other
                                                              : value % other);
    }
    return value;
  }

  std::int64_t sum(int depth) {
    std::int64_t value = product(depth);
    while (const char mark = accept("+-")) value = require(true, value + (mark == '+' ? 1 : -1) * product(depth));
    return value;
  }
};

}  // namespace

std::optional<std::int64_t> shellArithmetic(std::string_view text,
                                            const std::function<std::string(std::string_view)>& valueOf) {
  Calculator calculator{text, valueOf};
  const std::int64_t value = calculator.sum(0);
  return calculator.known && calculator.rest.empty() ? std::optional(value) : std::nullopt;
}

}  // namespace crossdock::tools
