// Users' profiles, read from YAML.

#include "inspect/environment/profile.hpp"

#include <fmt/core.h>

#include <algorithm>

#include <filesystem>
#include <functional>

#include "common/document/document.hpp"
#include "common/input/environment.hpp"
#include "common/text.hpp"
#include "common/variables/variables.hpp"
#include "inspect/environment/references.hpp"

namespace crossdock::tools {
namespace {

namespace fs = std::filesystem;

constexpr int kFormatVersion = 1;
constexpr std::size_t kMaxEntries = 1024;
constexpr std::size_t kMaxChain = 16;

const std::string& oneOf(const std::vector<std::string>& names, const std::string& word, const Node& where) {
  if (!listHas(names, word)) where.reject(fmt::format("{} is not one of {}", inQuotes(word), joined(names, ", ")));
  return word;
}

const Profile* findBuiltIn(std::string_view name) {
  for (const Profile& profile : builtInProfiles()) {
    if (name.find_first_of("./") == std::string_view::npos && folded(profile.name) == folded(name)) return &profile;
  }
  return nullptr;
}

std::string unknownProfile(std::string_view name) {
  std::vector<std::string> names;
  for (const Profile& profile : builtInProfiles()) names.push_back(profile.name);
  return fmt::format("{} is neither a file nor a built-in profile; give a YAML file, or one of {}", inQuotes(name),
                     joined(names, ", "));
}

// The next three never quote a value, which may be a secret.

const std::string& textOf(const Node& node) {
  const std::string& text = node.scalar();
  if (text.find('\0') != std::string::npos) node.reject("a value holds a NUL character, which no variable can hold");
  if (text.size() > kMaxValueBytes) node.reject("a value is longer than the 128 KiB that Linux allows; shorten it");
  return text;
}

std::span<const Node> entriesIn(const Node& root, std::string_view name) {
  const Node* section = root.find(name);
  if (section == nullptr || section->isNull()) return {};
  if (!section->isMap()) section->reject(fmt::format("{} is not a map; write NAME: value, one to a line", name));
  if (section->children().size() > kMaxEntries) {
    section->reject(fmt::format("{} has more than {} entries; remove some", name, kMaxEntries));
  }
  return section->children();
}

const std::string& variableOf(const Node& entry) {
  if (isVariableName(entry.key())) return entry.key();
  entry.reject(fmt::format("{} is no variable's name; write NAME: value, with letters, digits and underscores in NAME",
                           inQuotes(entry.key().substr(0, entry.key().find('=')))));
}

/// One value, or a list of them.
std::vector<std::string> textsOf(const Node& node) {
  if (node.isNull()) return {};
  if (!node.isList()) return {textOf(node)};
  if (node.children().size() > kMaxEntries) node.reject(fmt::format("a list has more than {} items", kMaxEntries));
  std::vector<std::string> texts;
  for (const Node& item : node.children()) texts.push_back(textOf(item));
  return texts;
}

/// Drops what the extended profile says about a variable. Returns whether it said anything.
bool forget(Profile& profile, const std::string& name) {
  const auto named = [&](const auto& entry) { return entry.name == name; };
  return std::erase_if(profile.values, named) + std::erase_if(profile.prepends, named) +
             std::erase_if(profile.discoveries, named) >
         0;
}

void readValues(Profile& profile, const Node& root, std::string_view section) {
  for (const Node& entry : entriesIn(root, section)) {
    const std::string& name = variableOf(entry);
    const bool inherited = forget(profile, name);
    if (entry.isNull() && inherited) continue;
    if (entry.isNull()) entry.reject(fmt::format("{} has no value; give one, or \"\" for an empty one", name));
    (isPathList(name) ? profile.prepends : profile.values)
        .push_back({name, section == "env" ? withoutReferences(textOf(entry)) : textOf(entry)});
  }
}

/// Refuses values that are made from each other, and so could never be set.
void refuseCycles(const Profile& profile, std::span<const Node> derived) {
  std::map<std::string_view, std::string_view> unvisited;
  for (const Assignment& value : profile.values) unvisited[value.name] = value.text;
  std::vector<std::string_view> trail;
  const std::function<void(std::string_view)> visit = [&](std::string_view name) {
    if (const std::span cycle(std::ranges::find(trail, name), trail.end()); !cycle.empty()) {
      // The extended profile has no cycle, so one of this file's entries is in it.
      const Node& entry = *std::ranges::find_if(derived, [&](const Node& each) { return listHas(cycle, each.key()); });
      entry.reject(fmt::format("{} is made from itself, by a cycle of {}; give one of them a value of its own",
                               entry.key(), counted(std::ssize(cycle), "reference")));
    }
    const auto value = unvisited.extract(name);
    if (!value) return;
    trail.push_back(name);
    std::ranges::for_each(referencesIn(value.mapped()), std::cref(visit));
    trail.pop_back();
  };
  for (const Node& entry : derived) visit(entry.key());
}

void readDiscoveries(Profile& profile, const Node& root) {
  for (const Node& entry : entriesIn(root, "discover")) {
    const std::string& name = variableOf(entry);
    std::erase_if(profile.discoveries, [&](const Discovered& old) { return old.name == name; });
    profile.discoveries.push_back(entry.isList() ? Discovered{name, "path", textsOf(entry)}
                                                 : Discovered{name, oneOf(discoveryNames(), entry.scalar(), entry)});
  }
}

void readRequirements(Profile& profile, const Node& root) {
  for (const Node& entry : entriesIn(root, "floors")) {
    profile.floors.erase(
        oneOf({"nccl", "aws-ofi-nccl", "libfabric", "gdrcopy", "efa-driver", "efa-installer", "nvshmem"}, entry.key(),
              entry));
    if (entry.isNull()) continue;
    const std::optional<Version> version = Version::parse(entry.scalar());
    if (!version) entry.rejectWanting("a version, such as 2.30.4");
    profile.floors[entry.key()] = *version;
  }
  if (const Node* paths = root.find("required_paths")) profile.requiredPaths = textsOf(*paths);
  if (const Node* types = root.find("instance_types")) profile.instanceTypes = textsOf(*types);
}

Profile readProfile(const fs::path& path, std::vector<fs::path> chain);

Profile extended(const Node& extends, const std::vector<fs::path>& chain) {
  const std::string& name = textOf(extends);
  if (const Profile* builtIn = findBuiltIn(name)) return *builtIn;
  const fs::path path = chain.back().parent_path() / name;
  std::error_code failure;
  if (name.empty() || !fs::exists(path, failure)) extends.reject(unknownProfile(name));
  for (const fs::path& earlier : chain) {
    if (fs::equivalent(earlier, path, failure)) {
      extends.reject(fmt::format("extending {} makes a cycle; remove one of the `extends`", inQuotes(name)));
    }
  }
  if (chain.size() == kMaxChain) extends.reject(fmt::format("more than {} files extend each other", kMaxChain));
  return readProfile(path, chain);
}

/// `chain` holds the files that extend this one.
Profile readProfile(const fs::path& path, std::vector<fs::path> chain) {
  chain.push_back(path);
  const Node root = readYaml(path);
  if (!root.isMap()) root.reject("a profile is a map with keys such as `env`; for a shell script, use --source");
  if (const Node* version = root.find("format_version"); version && parseInteger(version->text()) != kFormatVersion) {
    version->rejectWanting(fmt::format("{}, the only format that this release reads", kFormatVersion));
  }
  for (const Node& section : root.children()) {
    oneOf({"format_version", "name", "description", "extends", "env", "derived", "prepend", "discover", "floors",
           "required_paths", "instance_types"},
          section.key(), section);
  }

  const Node* extends = root.find("extends");
  Profile profile = extends == nullptr ? Profile{} : extended(*extends, chain);
  const Node* name = root.find("name");
  profile.name = name == nullptr ? path.string() : textOf(*name);
  if (const Node* description = root.find("description")) profile.summary = description->scalar();
  readValues(profile, root, "env");
  readValues(profile, root, "derived");
  refuseCycles(profile, entriesIn(root, "derived"));
  for (const Node& entry : entriesIn(root, "prepend")) {
    profile.prepends.push_back({variableOf(entry), joined(textsOf(entry), ":")});
  }
  readDiscoveries(profile, root);
  readRequirements(profile, root);
  return profile;
}

}  // namespace

Profile loadProfile(const std::string& nameOrPath) {
  if (const Profile* builtIn = findBuiltIn(nameOrPath)) return *builtIn;
  std::error_code failure;
  if (!fs::exists(nameOrPath, failure)) rejectInput(unknownProfile(nameOrPath));
  return readProfile(nameOrPath, {});
}

}  // namespace crossdock::tools
