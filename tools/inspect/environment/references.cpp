#include "inspect/environment/references.hpp"

#include <fmt/core.h>

#include "common/text.hpp"

namespace crossdock::tools {
namespace {

/// The name in the reference with which `text` starts, if it does.
std::string_view referenceAt(std::string_view text) {
  // Bounded, so that a text full of "${" is not searched over and over.
  constexpr std::size_t kLongestReference = 256;
  if (!text.starts_with("${")) return {};
  const std::size_t close = text.substr(0, kLongestReference).find('}');
  const std::string_view name = close == std::string_view::npos ? "" : text.substr(2, close - 2);
  return isVariableName(name) ? name : "";
}

}  // namespace

std::vector<std::string_view> referencesIn(std::string_view text) {
  std::vector<std::string_view> names;
  for (; !text.empty(); text.remove_prefix(text.starts_with("$$") ? 2 : 1)) {
    if (const std::string_view name = referenceAt(text); !name.empty()) names.push_back(name);
  }
  return names;
}

std::string withoutReferences(std::string_view text) {
  std::string escaped;
  for (const char c : text) escaped.append(c == '$' ? 2 : 1, c);
  return escaped;
}

Expansion expandReferences(std::string_view text, const Environment& environment,
                           const std::set<std::string>& secrets) {
  Expansion result;
  while (!text.empty()) {
    const std::string_view name = referenceAt(text);
    if (name.empty()) {
      result.text += text.front();
      text.remove_prefix(text.starts_with("$$") ? 2 : 1);
      continue;
    }
    const Given* value = findVariable(environment, name);
    if (value == nullptr || value->text.empty()) return {.missing = std::string(name)};
    result.text += value->text;
    result.secret |= isSecret(name, value->text) || secrets.contains(std::string(name));
    text.remove_prefix(name.size() + 3);
    if (result.text.size() > kMaxValueBytes) {
      rejectInput(fmt::format("${{{}}} makes a value longer than the 128 KiB that Linux allows; shorten it", name));
    }
  }
  return result;
}

}  // namespace crossdock::tools
