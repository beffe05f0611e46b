#include "recipes/layout/layout.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <cctype>
#include <cmath>
#include <filesystem>

#include "common/text.hpp"
#include "recipes/layout/compliance.hpp"
#include "recipes/layout/draft.hpp"
#include "recipes/layout/overrides.hpp"
#include "recipes/layout/resolve.hpp"
#include "recipes/layout/rules.hpp"
#include "recipes/layout/traffic.hpp"

namespace crossdock::tools {
namespace {

using enum LayoutField;

Node orNull(std::int64_t number) { return number > 0 ? Node(number) : Node(); }

std::string shellWord(const std::string& word) {
  const auto plain = [](unsigned char c) {
    return std::isalnum(c) != 0 || std::string_view("+-_.:=").find(static_cast<char>(c)) != std::string_view::npos;
  };
  return std::ranges::all_of(word, plain) ? word : shellQuoted(word);
}

/// With its file relative to the recipe's folder, to keep the table narrow.
std::string shortOrigin(std::string origin, const Recipe& recipe) {
  std::string up;
  for (auto folder = std::filesystem::path(recipe.name).parent_path();
       folder.has_filename() && folder.filename() != ".."; folder = folder.parent_path(), up += "../") {
    const std::string prefix = folder.string() + '/';
    const std::size_t at = origin.find(prefix);
    if (at == 0 || (at != std::string::npos && origin[at - 1] == ' ')) return origin.replace(at, prefix.size(), up);
  }
  return origin;
}

void addFields(Draft& draft, const Recipe& recipe, const ParallelLayout& layout, const Sizes& sizes) {
  draft.json.set("recipe", recipe.name);
  draft.json.set("framework", nameOf(recipe.dialect));
  std::vector<std::vector<std::string>> rows;
  Node origins = Node::map();
  std::vector<std::string> assumed;
  const auto addQuotient = [&](const char* name, const char* label, std::int64_t number, const char* formula) {
    draft.json.set(name, orNull(number));
    if (number > 0) rows.push_back({label, std::to_string(number), formula});
  };
  for (const FieldInfo& info : shownFields()) {
    if (!draft.json.set(info.name, layout.node(info.field)).isNull()) {
      rows.push_back(
          {std::string(info.label), layout.text(info.field), shortOrigin(layout[info.field]->origin, recipe)});
      origins.set(info.name, layout[info.field]->origin);
      if (!layout.isCertain(info.field)) assumed.emplace_back(info.name);
    }
    if (info.field == kEtp) {
      addQuotient("dp", "DP", sizes.dp(), "world / (TP x PP x CP)");
      addQuotient("expert_dp", "expert DP", sizes.expertDp(), "world / (ETP x EP x PP)");
    } else if (info.field == kMbs) {
      addQuotient("accumulation_steps", "accumulation steps", sizes.accumulationSteps(), "GBS / (MBS x DP)");
    }
  }
  addQuotient("experts_per_rank", "experts per rank",
              sizes[kExperts] % sizes[kEp] == 0 ? sizes[kExperts] / sizes[kEp] : 0, "experts / EP");
  draft.json.set("origins", origins);
  draft.json.set("assumed", assumed);
  draft.text += fmt::format("Layout of {} ({})\n{}", recipe.name, nameOf(recipe.dialect), formatTable(rows));
}

/// The words that make the change, as the recipe's framework spells it.
std::vector<std::string> wordsFor(const Recipe& recipe, LayoutField field, std::int64_t number) {
  const std::string value = std::to_string(number);
  if (field == kWorld) return {"--world", value};
  const bool isSwitch = infoOf(field).type == FieldType::kSwitch;
  const std::string path = pathsOf(field, recipe.dialect).front();
  if (isLaunchLine(recipe.dialect) && path.starts_with("env_vars."))
    return {path.substr(path.find('.') + 1) + '=' + value};
  if (recipe.dialect != Dialect::kMegatronFlags) return {overrideFor(recipe, path, isSwitch ? "true" : value)};
  const std::string flag = "--" + splitList(infoOf(field).flags, ' ').front();
  return isSwitch ? std::vector{flag} : std::vector{flag, value};
}

void addSuggestions(Draft& draft, const Recipe& recipe, const Sizes& sizes) {
  Node& list = draft.json.set("suggestions", Node::list());
  std::vector<std::string> lines;
  for (const LayoutChanges& changes : nearestLayouts(sizes)) {
    // verl's batch is set in prompts.
    const std::int64_t samples = std::max<std::int64_t>(sizes[kSamples], 1);
    if (changes.contains(kGbs) && changes.at(kGbs) % samples != 0) continue;
    Sizes changed = sizes;
    Node values = Node::map();
    std::vector<std::string> summary;
    std::vector<std::string> words;
    for (const auto& [field, number] : changes) {
      changed.set(field, number);
      const bool isSwitch = infoOf(field).type == FieldType::kSwitch;
      values.set(infoOf(field).name, isSwitch ? Node(true) : Node(number));
      summary.push_back(fmt::format("{} {}", infoOf(field).label, isSwitch ? "on" : std::to_string(number)));
      for (std::string& word : wordsFor(recipe, field, field == kGbs ? number / samples : number))
        words.push_back(std::move(word));
    }
    list.add(Node::map({{"changes", values},
                        {"dp", orNull(changed.dp())},
                        {"expert_dp", orNull(changed.expertDp())},
                        {"words", words}}));
    const std::string grids =
        changed.dp() > 0 ? fmt::format(" (DP {}, expert DP {})", changed.dp(), changed.expertDp()) : "";
    lines.push_back(joined(summary, ", ") + grids);
    std::ranges::transform(words, words.begin(), shellWord);
    lines.push_back("    " + joined(words, " "));
  }
  draft.addParagraph("Nearest valid layouts", lines);
}

void addTraffic(Draft& draft, const Traffic& traffic) {
  std::vector<std::vector<std::string>> rows{{"", "rows per token", "bytes per step"}};
  Node perToken = Node::map();
  Node perStep = traffic.bytesPerStep ? Node::map() : Node();
  const auto add = [&](const char* name, const char* label, double Destinations::*part) {
    perToken.set(name, traffic.rowsPerToken.*part);
    if (traffic.bytesPerStep) perStep.set(name, std::round(*traffic.bytesPerStep.*part));
    rows.push_back({label, fmt::format("{:.2f}", traffic.rowsPerToken.*part),
                    traffic.bytesPerStep ? formatBytes(*traffic.bytesPerStep.*part) : "unknown"});
  };
  add("own_rank", "staying on their rank", &Destinations::ownRank);
  add("inside_nodes", "inside nodes", &Destinations::insideNode);
  add("between_nodes", "between nodes, all-to-all", &Destinations::betweenNodes);
  add("between_nodes_once", "between nodes, once per node", &Destinations::betweenNodesOnce);
  draft.json.set(
      "traffic",
      Node::map({{"gpus_per_node", traffic.gpusPerNode}, {"rows_per_token", perToken}, {"bytes_per_step", perStep}}));
  draft.text += fmt::format("\nExpert traffic with even routing, BF16 rows and {} per node\n{}",
                            counted(traffic.gpusPerNode, "GPU"), formatTable(rows));
  if (!traffic.bytesPerStep) draft.text += "  Bytes per step need GBS, the sequence length and the number of layers.\n";
}

void addCompliance(Draft& draft, Dialect dialect, const Compliance& compliance) {
  Node violations = Node::list();
  for (const Violation& violation : compliance.violations) {
    violations.add(Node::map({{"name", violation.name},
                              {"value", violation.value},
                              {"origin", violation.origin},
                              {"message", violation.describe()}}));
  }
  draft.json.set("determinism", Node::map({{"version", kDeterminismVersion},
                                           {"violations", violations},
                                           {"unchecked", compliance.unchecked},
                                           {"overrides", compliance.overrides},
                                           {"remove_flags", compliance.removeFlags},
                                           {"set_variables", compliance.setVariables}}));
  const bool complies = compliance.violations.empty();
  if (!complies) {
    draft.text += '\n' + describeViolations(compliance.violations) + '\n';
  } else if (compliance.unchecked.empty()) {
    draft.text += fmt::format("\nThe recipe keeps the determinism rules, version {}.\n", kDeterminismVersion);
  }
  draft.addParagraph("Determinism options not checked, since the file leaves them to the Python recipe",
                     compliance.unchecked);
  std::vector<std::string> lines;
  for (const std::string& flag : compliance.removeFlags) lines.push_back("remove " + flag);
  for (const std::string& variable : compliance.setVariables) lines.push_back("export " + shellWord(variable));
  for (const std::string& word : compliance.overrides) {
    if (!isLaunchLine(dialect)) lines.push_back(shellWord(word));
    if (isVerl(dialect) && !pathOf(word).starts_with("env_vars.")) lines.push_back("add " + shellWord(word));
  }
  draft.addParagraph(
      fmt::format("{}, {}", complies && compliance.unchecked.empty() ? "To pin the rules' defaults" : "To comply",
                  isLaunchLine(dialect) ? "change the launch line" : "add these overrides"),
      lines);
}

}  // namespace

Report reportLayout(const LayoutFlags& flags) {
  Recipe recipe = loadRecipe(flags.recipe);
  const ParallelLayout layout = resolveLayout(recipe, flags.recipe, flags.hardware);
  const Sizes sizes(layout);
  LayoutCheck check = checkLayout(sizes);
  if (!flags.deterministic) checkDeterministicMode(recipe, check);  // The flag reports the same, and more.
  bool passes = check.broken.empty();

  Draft draft;
  addFields(draft, recipe, layout, sizes);
  draft.addRules(check);
  addSuggestions(draft, recipe, sizes);
  draft.json.set("traffic", Node());
  if (const auto traffic = passes ? estimateTraffic(sizes) : std::nullopt) addTraffic(draft, *traffic);
  draft.json.set("determinism", Node());
  if (flags.deterministic) {
    const Compliance compliance = checkCompliance(recipe, processEnvironment());
    addCompliance(draft, recipe.dialect, compliance);
    recipe.notes.insert(recipe.notes.end(), compliance.notes.begin(), compliance.notes.end());
    passes = passes && compliance.violations.empty();
  }
  if (recipe.hasUnreadCode)
    recipe.notes.emplace_back(
        "code that is not read could change this layout; put it beside the script, or give the launch line alone");
  const ExitCode verdict = recipe.hasUnreadCode ? ExitCode::kInconclusive : ExitCode::kPass;
  return draft.finish("layout", passes ? verdict : ExitCode::kFail, recipe.notes);
}

}  // namespace crossdock::tools
