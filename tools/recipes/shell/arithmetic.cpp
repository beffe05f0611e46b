#include <algorithm>
#include <array>
#include <cmath>
#include <utility>

#include "common/document/document.hpp"
#include "common/input/environment.hpp"
#include "common/text.hpp"
#include "recipes/shell/shell.hpp"

namespace crossdock::tools {
namespace {

using ShellNumber = std::optional<std::int64_t>;

/// Doubles are exact below this, and larger results are left unknown.
constexpr double kLargestShellNumber = 1e15;

struct ShellOperator {
  std::string_view name;
  int precedence;
  double (*apply)(double, double);
};

constexpr double truthOf(bool holds) { return holds ? 1 : 0; }

/// A name comes before any that it starts with.
constexpr std::array<ShellOperator, 14> kShellOperators{{
    {"||", 1, [](double a, double b) { return truthOf(a != 0 || b != 0); }},
    {"&&", 2, [](double a, double b) { return truthOf(a != 0 && b != 0); }},
    {"==", 3, [](double a, double b) { return truthOf(a == b); }},
    {"!=", 3, [](double a, double b) { return truthOf(a != b); }},
    {"<=", 4, [](double a, double b) { return truthOf(a <= b); }},
    {">=", 4, [](double a, double b) { return truthOf(a >= b); }},
    {"<", 4, [](double a, double b) { return truthOf(a < b); }},
    {">", 4, [](double a, double b) { return truthOf(a > b); }},
    {"+", 5, [](double a, double b) { return a + b; }},
    {"-", 5, [](double a, double b) { return a - b; }},
    {"**", 7, [](double a, double b) { return b < 0 ? HUGE_VAL : std::pow(a, b); }},
    {"*", 6, [](double a, double b) { return a * b; }},
    {"/", 6, [](double a, double b) { return b == 0 ? HUGE_VAL : (a - std::fmod(a, b)) / b; }},
    {"%", 6, [](double a, double b) { return std::fmod(a, b); }},
}};

ShellNumber applied(std::string_view name, ShellNumber a, ShellNumber b) {
  if (!a || !b) return std::nullopt;
  const auto* how = std::ranges::find(kShellOperators, name, &ShellOperator::name);
  const double result = how->apply(static_cast<double>(*a), static_cast<double>(*b));
  return std::abs(result) < kLargestShellNumber ? ShellNumber(std::llround(result)) : std::nullopt;
}

/// A leading zero would make it octal.
ShellNumber decimalIn(std::string_view text) {
  const bool isOctal = text.size() > 1 && text.substr(text.starts_with('-') ? 1 : 0).starts_with('0');
  return isOctal ? std::nullopt : applied("+", parseInteger(text), 0);
}

struct Calculator {
  std::string_view rest;
  std::function<std::string(const std::string&)> valueOf;
  std::map<std::string, ShellNumber> assigned{};
  bool isUnderstood = true;
  bool mayBeSkipped = false;  ///< Set from the first `?`, `&&` or `||` on.
  int depth = 0;

  bool accept(std::string_view text) {
    rest = trimmed(rest);
    if (!rest.starts_with(text)) return false;
    rest.remove_prefix(text.size());
    return true;
  }

  void require(bool holds) {
    if (!holds) rest = "";
    isUnderstood = isUnderstood && holds;
  }

  ShellNumber set(const std::string& name, ShellNumber value) {
    require(isVariableName(name));
    assigned[name] = mayBeSkipped ? std::nullopt : value;
    return value;
  }

  ShellNumber sequence() {
    ShellNumber value = choice();
    while (accept(",")) value = choice();
    return value;
  }

  ShellNumber choice() {
    const ShellNumber condition = binary(1);
    if (!accept("?")) return condition;
    mayBeSkipped = true;
    const ShellNumber yes = nested(&Calculator::choice);
    require(accept(":"));
    const ShellNumber no = nested(&Calculator::choice);
    return !condition ? std::nullopt : *condition != 0 ? yes : no;
  }

  ShellNumber binary(int least) {
    ShellNumber value = operand();
    for (;;) {
      rest = trimmed(rest);
      const auto* how = std::ranges::find_if(kShellOperators, [&](auto& each) { return rest.starts_with(each.name); });
      if (how == kShellOperators.end() || how->precedence < least) return value;
      accept(how->name);
      mayBeSkipped = mayBeSkipped || how->precedence <= 2;
      value = applied(how->name, value, binary(how->precedence + 1));
      // Powers group from the right.
      require(how->name != "**" || !accept("**"));
    }
  }

  ShellNumber nested(ShellNumber (Calculator::*part)()) {
    require(++depth < kMaxDocumentDepth);
    const ShellNumber value = isUnderstood ? (this->*part)() : std::nullopt;
    --depth;
    return value;
  }

  ShellNumber operand() {
    if (accept("(")) {
      const ShellNumber inner = nested(&Calculator::sequence);
      require(accept(")"));
      return inner;
    }
    const std::string_view before = accept("++") ? "+" : accept("--") ? "-" : "";
    if (before.empty() && accept("-")) return applied("-", 0, nested(&Calculator::operand));
    if (before.empty() && accept("!")) return applied("==", 0, nested(&Calculator::operand));
    const std::string name(rest.substr(0, lengthOfName(rest)));
    require(!name.empty() && accept(name));
    if (before.empty() && !isVariableName(name)) return decimalIn(name);
    const ShellNumber value = assigned.contains(name) ? assigned[name] : decimalIn(valueOf(name));
    if (!before.empty()) return set(name, applied(before, value, 1));
    for (const std::string how : {"+", "-", "*", "/", "%"}) {
      if (accept(how + '=')) return set(name, applied(how, value, nested(&Calculator::choice)));
      if ((how == "+" || how == "-") && accept(how + how)) {
        set(name, applied(how, value, 1));
        return value;
      }
    }
    return !rest.starts_with("==") && accept("=") ? set(name, nested(&Calculator::choice)) : value;
  }
};

/// Whether an expression that is not understood may change a variable.
bool mayAssign(std::string_view text) {
  for (std::size_t at = 1; at + 1 < text.size(); ++at) {
    const std::string_view before = text.substr(0, at);
    const bool compares = text[at + 1] == '=' || std::string_view("=!<>").find(before.back()) != std::string_view::npos;
    if (text[at] == '=' && (!compares || before.ends_with("<<") || before.ends_with(">>"))) return true;
  }
  return text.find("++") != std::string_view::npos || text.find("--") != std::string_view::npos;
}

}  // namespace

std::string Shell::calculate(const std::string& text) {
  charge(1 + text.size());
  std::string basis = text;
  Calculator calculator{text, [&](const std::string& name) {
                          const Words items = valueOf(name, "", '$' + name);
                          const std::string value = joined(items, "");
                          charge(0, value.size());
                          if (isKnown(basis)) basis = value;
                          return value.empty() ? std::string("0") : value;
                        }};
  const ShellNumber value = calculator.sequence();
  std::string mark = unknown("$((" + text + "))", basis);
  if (calculator.isUnderstood && trimmed(calculator.rest).empty()) {
    for (const auto& [name, number] : calculator.assigned) store(name, {number ? std::to_string(*number) : mark});
    return value ? std::to_string(*value) : mark;
  }
  // What follows the last `=` is only read, unless it has a `++` or `--`.
  std::string written = mayAssign(text) ? withoutMarks(text) : "";
  if (const std::size_t end = written.rfind('='); !mayAssign(written.substr(end + 1))) written.resize(end + 1);
  for (std::size_t at = 0; at < written.size(); ++at) {
    const std::string name = written.substr(at, lengthOfName(std::string_view(written).substr(at)));
    if (isVariableName(name)) store(name, {mark});
    at += name.size();
  }
  return mark;
}

}  // namespace crossdock::tools
