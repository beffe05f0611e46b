#include "recipes/layout/overrides.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <cctype>
#include <vector>

#include "common/document/document.hpp"
#include "common/input/environment.hpp"
#include "common/input/spelling.hpp"
#include "common/text.hpp"

namespace crossdock::tools {
namespace {

std::string_view lastKey(std::string_view path) { return path.substr(path.rfind('.') + 1); }

void collectPaths(const Node& section, const std::string& prefix, std::vector<std::string>& paths) {
  if (!section.isMap()) return;
  for (const Node& entry : section.children()) {
    paths.push_back(prefix + entry.key());
    collectPaths(entry, prefix + entry.key() + '.', paths);
  }
}

/// What was probably meant: a near spelling, or the same key in another section.
std::optional<std::string> intendedPath(std::string_view path, const Node& config, std::vector<std::string> known) {
  for (const FieldInfo& info : fields()) {
    if (info.name != folded(lastKey(path))) continue;
    for (const Dialect dialect : {Dialect::kBridge, Dialect::kNemoRl, Dialect::kVerl, Dialect::kVerlSft}) {
      const std::vector<std::string> paths = pathsOf(info.field, dialect);
      if (!paths.empty() && std::ranges::count(known, paths.front()) > 0) return paths.front();
    }
  }
  collectPaths(config, "", known);
  if (auto near = misspeltName(path, known)) return near;
  const auto moved =
      std::ranges::find_if(known, [&](const std::string& other) { return lastKey(other) == lastKey(path); });
  return moved == known.end() ? std::nullopt : std::optional(*moved);
}

void requireKnown(const Node& config, std::string_view word, Dialect dialect, const Place& place) {
  const std::string_view path = pathOf(word);
  const std::vector<std::string> known = knownPaths(dialect);
  if (config.findPath(path) != nullptr || std::ranges::count(known, path) > 0) return;
  const bool isVariable = path.starts_with(variablesPath(dialect) + '.') && !word.starts_with('~');
  const bool adds = isVariable || word.starts_with('+');
  if (const auto meant = adds ? misspeltName(path, known) : intendedPath(path, config, known)) {
    place.reject(fmt::format("the recipe has no such key; did you mean {}?", *meant));
  }
  if (!adds)
    place.reject(fmt::format("the recipe has no such key; check its spelling, or add it with +{}=VALUE", path));
}

void erasePath(Node& section, std::string_view path) {
  const std::size_t dot = path.find('.');
  if (dot == std::string_view::npos) return section.erase(path);
  if (Node* next = section.find(path.substr(0, dot))) erasePath(*next, path.substr(dot + 1));
}

void placeAll(Node& node, const Place& place) {
  node.setPlace(place);
  for (Node& child : node.children()) placeAll(child, place);
}

Node overrideValue(std::string_view word, const Place& place) {
  const std::string_view text = word.substr(word.find('=') + 1);
  // Anything else is taken as it stands, since YAML would find meaning in ":4096:8", "a#b" or "*3".
  Node value = text.find_first_of("[{'\"") == 0 ? parseYaml(text, place) : folded(text) == "null" ? Node() : Node(text);
  placeAll(value, place);
  return value;
}

}  // namespace

std::string_view pathOf(std::string_view word) {
  word.remove_prefix(std::min(word.find_first_not_of("+~"), word.size()));
  return word.substr(0, word.find('='));
}

bool isOverride(std::string_view word) {
  const std::string_view path = pathOf(word);
  const auto allowed = [](unsigned char c) { return std::isalnum(c) != 0 || c == '_' || c == '.' || c == '-'; };
  return (word.starts_with('~') || word.find('=') != std::string_view::npos) && !path.empty() &&
         path.find_first_of(".-") != 0 && !path.ends_with('.') && path.find("..") == std::string_view::npos &&
         std::ranges::count(path, '.') < kMaxDocumentDepth && std::ranges::all_of(path, allowed);
}

void applyOverride(Node& config, std::string_view word, Dialect dialect) {
  if (!isOverride(word)) {
    rejectInput(fmt::format("{} is not an override; write section.key=value, and put Megatron's flags after --",
                            inQuotes(word.substr(0, word.find('=')))));
  }
  const Place place = Place::of(fmt::format("override {}", pathOf(word)));
  requireKnown(config, word, dialect, place);
  forceOverride(config, word, place);
}

void forceOverride(Node& config, std::string_view word, const Place& place) {
  if (word.starts_with('~')) return erasePath(config, pathOf(word));
  setPath(config, pathOf(word), overrideValue(word, place));
}

void setPath(Node& config, std::string_view path, Node value) {
  const std::size_t dot = path.find('.');
  const std::string_view key = path.substr(0, dot);
  Node* section = config.find(key);
  if (dot != std::string_view::npos) {
    if (section == nullptr || section->isNull()) section = &config.set(key, Node(Node::Kind::kMap, "", value.place()));
    if (!section->isMap()) value.reject(fmt::format("{} is a value, not a section", inQuotes(key)));
    setPath(*section, path.substr(dot + 1), std::move(value));
  } else if (section != nullptr && section->isMap() && value.isMap()) {
    for (const Node& entry : value.children()) setPath(*section, entry.key(), entry);
  } else {
    config.set(key, std::move(value));
  }
}

}  // namespace crossdock::tools
