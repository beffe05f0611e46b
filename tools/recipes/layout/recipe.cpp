#include "recipes/layout/recipe.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <filesystem>
#include <set>

#include "common/document/document.hpp"
#include "common/input/spelling.hpp"
#include "common/input/text_file.hpp"
#include "common/text.hpp"
#include "common/variables/variables.hpp"
#include "recipes/layout/megatron_flags.hpp"
#include "recipes/layout/overrides.hpp"

namespace crossdock::tools {
namespace {

namespace fs = std::filesystem;

enum class Syntax : std::uint8_t { kYaml, kJson, kShell, kPython };

/// As opposed to a launch line that was pasted into a file.
bool isProgram(const std::string& path, std::string_view text) {
  return path.ends_with(".sh") ||
         (text.starts_with("#!") && text.substr(0, text.find('\n')).find("sh") != std::string_view::npos);
}

/// By the file's name if that tells, and otherwise by the first line that does.
Syntax syntaxOf(const std::string& path, std::string_view text) {
  const std::string extension = folded(fs::path(path).extension().string());
  if (extension == "yaml" || extension == "yml") return Syntax::kYaml;
  if (extension == "json") return Syntax::kJson;
  if (isProgram(path, text) && extension != "py") return Syntax::kShell;
  if (extension == "py" || extension == "ipynb") return Syntax::kPython;
  for (const std::string& whole : splitList(text, '\n')) {
    const std::string_view line = trimmed(whole);
    if (line.starts_with('#') || line.starts_with("---")) continue;
    if (line.starts_with("import ") || line.starts_with("def ") ||
        (line.starts_with("from ") && line.find(" import ") != std::string_view::npos)) {
      return Syntax::kPython;
    }
    if (line.starts_with('{')) return Syntax::kYaml;
    if (const std::string_view word = line.substr(0, line.find(' '));
        word.ends_with(':') && isVariableName(word.substr(0, word.size() - 1))) {
      return Syntax::kYaml;
    }
    if (line.find("--") != std::string_view::npos) return Syntax::kShell;
  }
  return Syntax::kShell;
}

Dialect dialectOf(const Node& config) {
  if (config.find(kFlagSection) != nullptr) return Dialect::kMegatronFlags;
  if (config.find("policy") != nullptr) return Dialect::kNemoRl;
  for (const char* section : {"model", "train"}) {
    const Node* found = config.find(section);
    if (found != nullptr && found->isMap() && found->find("hf_id") == nullptr) return Dialect::kBridge;
  }
  config.reject(
      "this is not a recipe that can be read: Megatron-Bridge's has a \"model\" or \"train\" section, NeMo-RL's "
      "a \"policy\" section, and a file of Megatron's flags \"MODEL_ARGS\"");
}

/// A misspelt key in a file is not always wrong, since the frameworks have many more keys than are read here.
void noteMisspeltKeys(Recipe& recipe) {
  const std::vector<std::string> known = knownPaths(recipe.dialect);
  std::set<std::string> sections;
  for (const std::string& path : known) sections.insert(path.substr(0, path.rfind('.')));
  for (const std::string& section : sections) {
    const Node* found = recipe.config.findPath(section);
    if (found == nullptr || !found->isMap()) continue;
    for (const Node& entry : found->children()) {
      if (const auto meant = misspeltName(section + '.' + entry.key(), known)) {
        recipe.notes.push_back(fmt::format("{}: {} is not read; did you mean {}?", entry.place().describe(),
                                           inQuotes(entry.key()), *meant));
      }
    }
  }
}

void readVariables(Recipe& recipe) {
  const Node* section = recipe.valueAt(variablesPath(recipe.dialect));
  if (section == nullptr) return;
  // Not entries(), whose message would quote what may be a secret.
  if (!section->isMap()) section->reject("\"env_vars\" is not a map; write each variable as NAME: value");
  VariableValues values;
  for (const Node& entry : section->children()) {
    if (entry.isNull()) continue;
    recipe.variables[entry.key()] = {entry.scalar(), entry.place().describe()};
    values[entry.key()] = entry.text();
  }
  for (const VariableProblem& problem : checkVariables(values)) {
    recipe.notes.push_back(fmt::format("{}; {}", problem.message, problem.remedy));
  }
}

/// They would be passed over like any flag of Megatron's that says nothing about the layout.
void refuseOwnOptions(const std::vector<std::string>& words) {
  constexpr std::array kOwn{"--deterministic", "--json",    "--model",  "--world", "--hardware",
                            "--item",          "--variant", "--output", "-o"};
  for (const std::string& word : words) {
    const std::string name = word.substr(0, word.find('='));
    if (std::ranges::find(kOwn, name) == kOwn.end()) continue;
    rejectInput(fmt::format("{} is an option of Crossdock's, not of Megatron's; put it before --", name));
  }
}

}  // namespace

const Node* Recipe::valueAt(std::string_view path) const {
  const Node* node = config.findPath(path);
  return node == nullptr || node->isNull() || node->text() == "None" ? nullptr : node;
}

Recipe loadRecipe(const RecipeFlags& flags) {
  refuseOwnOptions(flags.megatronFlags);
  std::error_code ignored;
  // With flags and no file, the first override stands where the file would.
  const bool fileIsOverride = flags.file && isOverride(*flags.file) && !fs::exists(*flags.file, ignored);
  const bool hasFile = flags.file && !fileIsOverride;
  if (!hasFile && flags.megatronFlags.empty()) rejectInput("give a recipe file, or Megatron's flags after --");

  Recipe recipe{.name = hasFile ? *flags.file : "the command line"};
  Script script;
  bool isPasted = true;
  if (hasFile) {
    const std::string& path = recipe.name;
    if (!fs::exists(path, ignored) && path.ends_with("_config")) refusePython(path);
    const std::string text = readTextFile(path, kMaxYamlBytes);
    const Syntax syntax = syntaxOf(path, text);
    if (syntax == Syntax::kPython) refusePython(path);
    if (syntax == Syntax::kShell) {
      script = readScript(text, Place::of(path), true);
      isPasted = !isProgram(path, text);
    } else {
      recipe.config = withInherited((syntax == Syntax::kJson ? parseJson : parseYaml)(text, Place::of(path)), path);
      recipe.dialect = dialectOf(recipe.config);
      recipe.isPartial = recipe.dialect == Dialect::kBridge;
      if (recipe.dialect == Dialect::kMegatronFlags) script.invocations = {{wordsOfFlagFile(recipe.config)}};
    }
  }

  std::vector<std::string> overrides;
  if (recipe.dialect == Dialect::kMegatronFlags) {
    std::vector<Node> words;
    for (const std::string& word : flags.megatronFlags) {
      words.emplace_back(Node::Kind::kString, word, Place::of("the command line"));
    }
    recipe = recipeOfScript(recipe.name, std::move(script), words, isPasted);
  } else {
    for (const std::string& word : flags.megatronFlags) {
      if (!isOverride(word))
        rejectInput(recipe.name + " is not a launch line, so it takes section.key=value, not flags");
      overrides.push_back(word);
    }
  }
  if (fileIsOverride) overrides.push_back(*flags.file);
  overrides.insert(overrides.end(), flags.overrides.begin(), flags.overrides.end());
  for (const std::string& word : overrides) applyOverride(recipe.config, word, recipe.dialect);

  // What Megatron-Bridge saves is already resolved, and any "${" in it is only text.
  if (!isLaunchLine(recipe.dialect) && recipe.config.find("_target_") == nullptr) {
    recipe.config = interpolated(recipe.config);
  }
  noteMisspeltKeys(recipe);
  readVariables(recipe);
  return recipe;
}

}  // namespace crossdock::tools
