#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <cctype>

#include "common/document/document.hpp"
#include "common/text.hpp"

namespace crossdock::tools {
namespace {

using Kind = Node::Kind;

/// The first character of `text` and its length in bytes. A byte that starts none counts as U+FFFD.
std::pair<char32_t, std::size_t> firstCharacter(std::string_view text) {
  constexpr std::pair<char32_t, std::size_t> kInvalid{U'\ufffd', 1};
  constexpr std::array<char32_t, 5> kLeast{0, 0, 0x80, 0x800, 0x10000};
  const auto lead = static_cast<unsigned char>(text.front());
  if (lead < 0x80) return {lead, 1};
  const std::size_t length = lead < 0xe0 ? 2 : lead < 0xf0 ? 3 : 4;
  if (lead < 0xc0 || lead > 0xf4 || text.size() < length) return kInvalid;
  char32_t code = lead & (0x7fU >> length);
  for (const unsigned char tail : text.substr(1, length - 1)) {
    if ((tail & 0xc0) != 0x80) return kInvalid;
    code = code << 6 | (tail & 0x3fU);
  }
  return code < kLeast[length] || code > 0x10ffff || (code >> 11) == 0x1b ? kInvalid : std::pair{code, length};
}

/// In double quotes, with only the escapes that JSON and YAML share.
std::string doubleQuoted(std::string_view text) {
  constexpr std::string_view kSpecial = "\"\\\n\r\t";
  constexpr std::string_view kEscapes = "\"\\nrt";
  std::string result = "\"";
  while (!text.empty()) {
    const auto [code, length] = firstCharacter(text);
    // YAML takes U+0085, U+2028 and U+2029 for line breaks, and forbids the rest of these.
    const bool unprintable = code < 0x20 || (code >= 0x7f && code < 0xa0) || code == 0x2028 || code == 0x2029 ||
                             code == 0xfeff || (code >= 0xfffd && code <= 0xffff);
    if (const std::size_t special = kSpecial.find(text.front()); special != std::string_view::npos) {
      result += {'\\', kEscapes[special]};
    } else if (unprintable) {
      result += fmt::format("\\u{:04x}", static_cast<unsigned>(code));
    } else {
      result += text.substr(0, length);
    }
    text.remove_prefix(length);
  }
  return result + '"';
}

bool isJsonNumber(std::string_view text) {
  const auto skip = [&](std::string_view marks, std::size_t most) {
    const std::size_t count = std::min({text.find_first_not_of(marks), text.size(), most});
    text.remove_prefix(count);
    return count > 0;
  };
  const auto digits = [&] { return skip("0123456789", text.size()); };
  skip("-", 1);
  if (!skip("0", 1) && !digits()) return false;
  if (skip(".", 1) && !digits()) return false;
  if (!skip("eE", 1)) return text.empty();
  skip("+-", 1);
  return digits() && text.empty();
}

/// Whether every version of YAML reads `text` without quotes as that very string.
bool isPlainWord(std::string_view text) {
  constexpr std::array<std::string_view, 9> kReserved{"null", "true", "false", "yes", "no", "on", "off", "y", "n"};
  const auto allowed = [](unsigned char c) {
    return std::isalnum(c) != 0 || c == '_' || c == '-' || c == '.' || c == '/';
  };
  return !text.empty() && (std::isalpha(static_cast<unsigned char>(text.front())) != 0 || text.front() == '/') &&
         std::all_of(text.begin(), text.end(), allowed) &&
         std::find(kReserved.begin(), kReserved.end(), folded(text)) == kReserved.end();
}

/// For a node without children, in a form that is both JSON and YAML.
std::string leaf(const Node& node) {
  if (!node.isScalar()) return node.isNull() ? "null" : node.isList() ? "[]" : "{}";
  if (node.kind() == Kind::kBoolean) return folded(node.text());
  return node.kind() == Kind::kNumber && isJsonNumber(node.text()) ? node.text() : doubleQuoted(node.text());
}

void appendJson(std::string& out, const Node& node, std::size_t indent) {
  if (node.children().empty()) {
    out += leaf(node);
    return;
  }
  // A list of numbers stays on one line, so that a changed table is one line of a diff.
  const bool isRow = node.isList() && std::ranges::all_of(node.children(), [](const Node& item) {
                       return item.kind() == Kind::kNumber;
                     });
  const auto lineAt = [&](std::size_t depth) { return isRow ? "" : '\n' + std::string(depth, ' '); };
  out += node.isMap() ? '{' : '[';
  for (const Node& child : node.children()) {
    if (&child != node.children().data()) out += isRow ? ", " : ",";
    out += lineAt(indent + 2);
    if (node.isMap()) out += doubleQuoted(child.key()) + ": ";
    appendJson(out, child, indent + 2);
  }
  out += lineAt(indent) + (node.isMap() ? '}' : ']');
}

/// Starts where the line is already indented.
void appendYaml(std::string& out, const Node& node, std::size_t indent) {
  if (node.children().empty()) {
    out += (node.kind() == Kind::kString && isPlainWord(node.text()) ? node.text() : leaf(node)) + '\n';
  }
  for (const Node& child : node.children()) {
    if (&child != node.children().data()) out.append(indent, ' ');
    if (node.isList()) {
      out += "- ";
    } else {
      out += isPlainWord(child.key()) ? child.key() : doubleQuoted(child.key());
      out += child.children().empty() ? ": " : ":\n" + std::string(indent + 2, ' ');
    }
    appendYaml(out, child, indent + 2);
  }
}

}  // namespace

std::string writeJson(const Node& node) {
  std::string out;
  appendJson(out, node, 0);
  return out + '\n';
}

std::string writeYaml(const Node& node) {
  std::string out;
  appendYaml(out, node, 0);
  return out;
}

}  // namespace crossdock::tools
