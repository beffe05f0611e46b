#include "inspect/environment/formats.hpp"

#include <fmt/core.h>

#include <algorithm>

#include "common/document/document.hpp"
#include "common/variables/variables.hpp"

namespace crossdock::tools {
namespace {

/// An origin may hold a file's name, which must not be able to end the comment.
std::string comment(std::string text) {
  const bool safeUnicode = writeJson(text).find("\\u") == std::string::npos;
  std::ranges::replace_if(
      text, [&](unsigned char c) { return c < ' ' || (c > '~' && !safeUnicode); }, '?');
  return "# " + text;
}

}  // namespace

std::string withoutExpansion(std::string_view text) {
  std::string escaped;
  for (std::size_t at = 0; at < text.size(); ++at) {
    if (text.substr(at, 2) == "$(" || text.substr(at, 2) == "$$") escaped += '$';
    escaped += text[at];
  }
  return escaped;
}

std::vector<std::string> printedNames(const Resolved& resolved) {
  std::vector<std::string> names;
  for (const auto& [name, value] : resolved.environment) {
    if (resolved.managed.contains(name) || (isVariableName(name) && isTransportVariable(name))) names.push_back(name);
  }
  return names;
}

std::string toShell(const Resolved& resolved) {
  std::string text;
  for (const std::string& name : printedNames(resolved)) {
    const Given& value = resolved.environment.at(name);
    text += resolved.secrets.contains(name)
                ? comment(fmt::format("{} is a secret, and is not shown ({})", name, value.origin))
                : fmt::format("export {}={}  {}", name, shellQuoted(value.text), comment(value.origin));
    text += '\n';
  }
  return text;
}

std::string toKubernetes(const Resolved& resolved) {
  std::string text;
  for (const std::string& name : printedNames(resolved)) {
    const Given& value = resolved.environment.at(name);
    Node entry = Node::map({{"name", name}});
    if (resolved.secrets.contains(name)) {
      entry.set("valueFrom", Node::map({{"secretKeyRef", Node::map({{"name", "crossdock"}, {"key", name}})}}));
    } else {
      entry.set("value", withoutExpansion(value.text));
    }
    std::string item = writeYaml(Node(std::vector{entry}));
    text += item.insert(item.find('\n'), "  " + comment(value.origin));
  }
  return text.empty() ? "env: []\n" : "env:\n" + text;
}

Node toNode(const Resolved& resolved) {
  Node variables = Node::map();
  for (const std::string& name : printedNames(resolved)) {
    const Given& value = resolved.environment.at(name);
    const bool secret = resolved.secrets.contains(name);
    variables.add(
        Node::map({{"value", secret ? Node() : Node(value.text)}, {"origin", value.origin}, {"secret", secret}}), name);
  }
  return variables;
}

}  // namespace crossdock::tools
