// When two logged values are the same.

#include <fmt/core.h>

#include <algorithm>
#include <bit>
#include <charconv>
#include <cmath>
#include <string>

#include "common/text.hpp"
#include "inspect/compare/log.hpp"

namespace crossdock::tools {
namespace {

constexpr std::string_view kDigits = "0123456789";

struct Number {
  Notation notation = Notation::kText;
  bool negative = false;
  std::string_view digits{};  ///< Of an integer.
  double magnitude = 0;       ///< Of the rest.
};

std::size_t significantDigits(std::string_view text) {
  text = text.substr(0, text.find_first_of("eE"));
  text.remove_prefix(std::min(text.find_first_not_of("0."), text.size()));
  return text.size() - std::count(text.begin(), text.end(), '.');
}

Number parseNumber(std::string_view text) {
  Number number{.negative = text.starts_with('-')};
  if (number.negative || text.starts_with('+')) text.remove_prefix(1);
  if (text.empty() || text.starts_with('-')) return {};
  if (text.find_first_not_of(kDigits) == std::string_view::npos) {
    // With a zero in front it is more likely a digest.
    if (text.size() > 1 && text.starts_with('0')) return {};
    return {Notation::kInteger, number.negative, text};
  }
  // So is hexadecimal without an exponent.
  const bool hex = (text.starts_with("0x") || text.starts_with("0X")) && text.find_first_of("pP") != std::string::npos;
  if (hex) text.remove_prefix(2);
  const char* end = text.data() + text.size();
  const auto [stop, failure] =
      std::from_chars(text.data(), end, number.magnitude, hex ? std::chars_format::hex : std::chars_format::general);
  if (failure != std::errc() || stop != end || text.starts_with('-') || text.ends_with(')')) return {};
  number.notation = !std::isfinite(number.magnitude)      ? Notation::kNotFinite
                    : hex || significantDigits(text) >= 9 ? Notation::kFullReal
                                                          : Notation::kShortReal;
  return number;
}

bool isInteger(const Number& real, std::string_view digits) {
  return real.magnitude == std::floor(real.magnitude) && fmt::format("{:.0f}", real.magnitude) == digits;
}

/// Python, JSON and spreadsheets each spell these in their own case.
bool isSameBoolean(std::string_view a, std::string_view b) {
  const std::string word = folded(a);
  return (word == "true" || word == "false") && word == folded(b) && a.size() == word.size() && b.size() == word.size();
}

}  // namespace

Notation notationOf(std::string_view text) { return parseNumber(text).notation; }

bool sameValue(std::string_view a, std::string_view b) {
  if (a == b) return true;
  const Number x = parseNumber(a);
  const Number y = parseNumber(b);
  if (x.notation == Notation::kText || y.notation == Notation::kText) return isSameBoolean(a, b);
  if (x.negative != y.negative) return false;
  if (x.notation == Notation::kInteger) {
    return y.notation == Notation::kInteger ? x.digits == y.digits : isInteger(y, x.digits);
  }
  if (y.notation == Notation::kInteger) return isInteger(x, y.digits);
  return std::bit_cast<std::uint64_t>(x.magnitude) == std::bit_cast<std::uint64_t>(y.magnitude);
}

}  // namespace crossdock::tools
