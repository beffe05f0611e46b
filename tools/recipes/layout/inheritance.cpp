#include "recipes/layout/recipe.hpp"

#include <fmt/core.h>

#include <filesystem>
#include <vector>

#include "common/document/document.hpp"
#include "common/text.hpp"

namespace crossdock::tools {
namespace {

namespace fs = std::filesystem;

/// Looking a key up takes time in proportion to its map, so maps are kept small.
void requireSmall(const Node& section) {
  if (section.isMap() && section.children().size() > kMaxSectionKeys) {
    section.reject(fmt::format("this section has more than {} keys; is the file a recipe?", kMaxSectionKeys));
  }
}

void requireAllSmall(const Node& node) {
  requireSmall(node);
  for (const Node& child : node.children()) requireAllSmall(child);
}

void merge(Node& base, const Node& over) {
  for (const Node& entry : over.children()) {
    if (entry.key() == "_override_") continue;
    if (!entry.isMap()) {
      base.set(entry.key(), entry);
      continue;
    }
    const Node* replaces = entry.find("_override_");
    Node* section = base.find(entry.key());
    if (section == nullptr || !section->isMap() || (replaces != nullptr && replaces->boolean())) {
      section = &base.set(entry.key(), Node(Node::Kind::kMap, "", entry.place()));
    }
    merge(*section, entry);
  }
  requireSmall(base);
}

class Ancestry {
 public:
  Node resolve(Node config, const std::string& path) {
    if (!config.isMap()) config.reject("a recipe is a map of sections, and this is not one");
    requireAllSmall(config);
    Node result(Node::Kind::kMap, "", config.place());
    if (const Node* defaults = config.find("defaults"); defaults != nullptr && !defaults->isNull()) {
      chain_.push_back(path);
      for (const Node& parent : defaults->isList() ? defaults->children() : std::vector{*defaults}) {
        merge(result, inherit(parent, path));
      }
      chain_.pop_back();
    }
    config.erase("defaults");
    merge(result, config);
    return result;
  }

 private:
  Node inherit(const Node& name, const std::string& child) {
    if (!name.isScalar()) name.rejectWanting("the path of a YAML file, or a list of such paths");
    const std::string path = locate(name.text(), child);
    std::error_code ignored;
    if (!fs::is_regular_file(path, ignored)) {
      name.reject(fmt::format("\"defaults\" names {}, but there is no file {}", inQuotes(name.text()), path));
    }
    for (const std::string& descendant : chain_) {
      if (!fs::equivalent(descendant, path, ignored)) continue;
      name.reject(fmt::format("\"defaults\" makes a cycle: {} -> {}; remove one link", joined(chain_, " -> "), path));
    }
    if (++files_ > kMaxRecipeFiles) name.reject(fmt::format("a recipe may draw on at most {} files", kMaxRecipeFiles));
    return resolve(readYaml(path), path);
  }

  /// Without its ".." where that still names the same file, since the path appears in every value's origin.
  static std::string locate(const std::string& name, const std::string& child) {
    const fs::path path = fs::path(child).parent_path() / name;
    std::error_code ignored;
    return fs::equivalent(path, path.lexically_normal(), ignored) ? path.lexically_normal() : path;
  }

  std::vector<std::string> chain_;
  int files_ = 1;
};

}  // namespace

Node withInherited(Node config, const std::string& path) { return Ancestry().resolve(std::move(config), path); }

}  // namespace crossdock::tools
