#include <fmt/chrono.h>

#include <algorithm>
#include <array>
#include <ctime>
#include <filesystem>
#include <limits>

#include "common/document/atomic_file.hpp"
#include "common/document/document.hpp"
#include "common/text.hpp"
#include "common/variables/variables.hpp"
#include "crossdock/error.hpp"
#include "recipes/card/card.hpp"
#include "recipes/layout/compliance.hpp"
#include "recipes/layout/draft.hpp"
#include "recipes/layout/resolve.hpp"

namespace crossdock::tools {
namespace {

namespace fs = std::filesystem;
using enum LayoutField;

constexpr int kReportVersion = 1;
constexpr std::array kRunShape{"tokens", "hidden", "experts", "topk", "dtype", "layout", "reduction", "dispatcher"};

/// The JSON report of a probe, a benchmark or a training run.
class RunReport {
 public:
  explicit RunReport(const std::string& path) : root_(readJson(path)) {
    for (const char* key : {"format_version", "command", "verdict"}) {
      if (find(key) == nullptr)
        root_.reject(fmt::format("there is no \"{}\"; give what a run printed with --json", key));
    }
    const Node& version = *find("format_version");
    if (version.integer(1, std::numeric_limits<int>::max()) > kReportVersion) {
      version.reject("this report is from a later release; record the card with that one");
    }
    const std::string command = folded(find("command")->scalar());
    if (command != "probe" && command != "bench" && !command.starts_with("train")) {
      find("command")->rejectWanting("the report of a probe, a benchmark or a training run");
    }
  }

  /// A benchmark keeps its sizes under "shape", and any report may give one only among its settings.
  [[nodiscard]] const Node* find(const std::string& key) const {
    for (const std::string& path : {key, "shape." + key, "settings." + key + ".value"}) {
      if (const Node* node = root_.findPath(path); node != nullptr && node->isScalar()) return node;
    }
    return nullptr;
  }

  [[nodiscard]] std::int64_t count(const std::string& key) const {
    if (find(key) == nullptr) root_.reject(fmt::format("there is no \"{}\"; is the report whole?", key));
    return find(key)->integer(1, kMaxParallelSize);
  }

  /// Null if it is missing, or must not be published.
  [[nodiscard]] Node publishable(const std::string& key) const {
    const Node* node = find(key);
    // A release's number has dots as an address does, but fewer of them.
    const bool isRelease = node != nullptr && key.ends_with("version") && splitList(node->text(), '.').size() <= 3;
    return node == nullptr || (!isRelease && mayIdentifySite(node->text())) ? Node() : *node;
  }

  /// Every number that is not a size, whatever the kind of run.
  [[nodiscard]] Node figures() const {
    Node figures = Node::map();
    for (const Node* section : {&root_, root_.find("checks"), root_.find("figures"), root_.find("fabric")}) {
      if (section == nullptr || !section->isMap()) continue;
      for (const Node& entry : section->children()) {
        const auto named = [&](std::string_view key) { return key == entry.key(); };
        constexpr std::array kHead{"format_version", "exit_code", "ranks", "nodes"};
        if (entry.kind() == Node::Kind::kNumber && isVariableName(entry.key()) && std::ranges::none_of(kHead, named) &&
            std::ranges::none_of(kRunShape, named)) {
          figures.set(entry.key(), entry);
        }
        if (figures.children().size() > kMostFigures) root_.reject("the report has too many figures for a card");
      }
    }
    return figures;
  }

 private:
  static constexpr std::size_t kMostFigures = 1000;
  Node root_;
};

/// Why the run is no evidence for the layout.
std::vector<std::string> objections(const RunReport& report, const Recipe& recipe, const ParallelLayout& layout) {
  if (const std::string& verdict = report.find("verdict")->text(); verdict != "PASS") {
    return {fmt::format("the report's verdict is {}, and only a run that passed verifies anything", inQuotes(verdict))};
  }
  std::vector<std::string> found;
  const std::int64_t ranks = report.count("ranks");
  const std::int64_t group = layout.number(kEp) * layout.number(kEtp);
  if (ranks != group && ranks != layout.number(kEp) && ranks != layout.number(kWorld)) {
    found.push_back(fmt::format("the run had {}, but the recipe's dispatch group (EP x ETP) has {}{}",
                                counted(ranks, "rank"), group,
                                layout[kWorld] ? " and its world " + layout.text(kWorld) : ""));
  }
  const std::int64_t world = layout.number(kWorld);
  const std::int64_t perNode =
      layout[kGpusPerNode] || !layout[kNodes] ? layout.number(kGpusPerNode) : world / layout.number(kNodes);
  // Groups are runs of consecutive ranks, so one that does not divide a node straddles two somewhere.
  if (report.count("nodes") == 1 && perNode > 0 && (group > perNode || (world > perNode && perNode % group != 0))) {
    found.push_back(fmt::format("the run stayed on one node, but the recipe's dispatch group of {} spans nodes of {}",
                                group, counted(perNode, "GPU")));
  }
  for (const LayoutField field : {kHidden, kExperts, kTopk, kTp, kPp, kCp, kEp, kEtp, kDispatcher}) {
    const Node* ran = report.find(std::string(infoOf(field).name));
    if (ran == nullptr || !layout.isCertain(field)) continue;
    // A run may name the flex dispatcher without its backend.
    if (const std::string text = FieldValue::read(field, *ran).text;
        !(layout.text(field) + ' ').starts_with(text + ' ')) {
      found.push_back(fmt::format("the run's {} is {}, but the recipe's is {} ({})", infoOf(field).label, text,
                                  layout.text(field), layout[field]->origin));
    }
  }
  const Given* pinned = findVariable(recipe.variables, "CROSSDOCK_PROVIDER");
  const auto familyOf = [](std::string_view name) { return folded(name) == "nccl" ? "nccl" : providerFamily(name); };
  if (const Node* provider = report.find("provider");
      pinned != nullptr && provider != nullptr && familyOf(pinned->text) != familyOf(provider->text())) {
    found.push_back(fmt::format("the run's provider is {}, but the recipe pins {} ({})", inQuotes(provider->text()),
                                inQuotes(pinned->text), pinned->origin));
  }
  return found;
}

Node variablesOf(const Environment& environment) {
  Node variables = Node::map();
  for (const auto& [name, value] : recordableVariables(environment)) variables.add(value.text, name);
  return variables;
}

Node verificationOf(const RunReport& report) {
  Node shape = Node::map();
  for (const char* key : kRunShape) {
    if (report.find(key) != nullptr) shape.set(key, report.publishable(key));
  }
  return Node::map({{"command", report.publishable("command")},
                    {"verdict", "PASS"},
                    {"ranks", report.count("ranks")},
                    {"nodes", report.count("nodes")},
                    {"device", report.publishable("device")},
                    {"provider", report.publishable("provider")},
                    {"loopback", report.publishable("fabric.loopback")},
                    {"digest", report.publishable("digest")},
                    {"shape", shape},
                    {"versions", Node::map({{"crossdock", report.publishable("version")},
                                            {"fabric", report.publishable("fabric.library")},
                                            {"torch", report.publishable("torch_version")}})},
                    {"figures", report.figures()},
                    {"environment", variablesOf(processEnvironment())}});
}

Node cardOf(const CardRecordFlags& flags, const Recipe& recipe, const ParallelLayout& layout, const RunReport& report) {
  const Sizes sizes(layout);
  Node parallel = Node::map();
  Node shape = Node::map();
  for (const FieldInfo& info : shownFields()) {
    (info.role == FieldRole::kShape ? shape : parallel)
        .set(info.name, layout.isCertain(info.field) ? layout.node(info.field) : Node());
  }
  const bool derivable = sizes.dp() > 0 && layout.isCertain(kTp) && layout.isCertain(kPp) && layout.isCertain(kCp) &&
                         layout.isCertain(kEp) && layout.isCertain(kEtp);
  parallel.set("dp", derivable ? Node(sizes.dp()) : Node());
  parallel.set("expert_dp", derivable ? Node(sizes.expertDp()) : Node());
  const std::string file = flags.recipe.file ? fs::path(recipe.name).stem().string() : "";
  const bool named = flags.recipe.file == recipe.name && !mayIdentifySite(file);
  return Node::map(
      {{"format", kCardFormat},
       {"format_version", kCardVersion},
       {"date", fmt::format("{:%F}", fmt::gmtime(std::time(nullptr)))},
       {"hardware", flags.hardware},
       {"recipe", Node::map({{"name", named ? Node(file) : Node()}, {"framework", nameOf(recipe.dialect)}})},
       {"layout", parallel},
       {"shape", shape},
       {"environment", variablesOf(recipe.variables)},
       {"verification", verificationOf(report)}});
}

/// A slip of the finger must not cost a recipe, a report or somebody else's card.
void requireReplaceable(const std::string& path) {
  std::error_code ignored;
  if (!fs::is_regular_file(path, ignored) || fs::file_size(path, ignored) == 0) return;
  std::string problem = "it is not one of Crossdock's cards";
  try {
    if (isCrossdockCard(readYaml(path))) return;
  } catch (const Error& error) {
    problem = error.what();
  }
  rejectInput(fmt::format("{} will not be replaced ({}); choose another name, or remove it first", path, problem));
}

}  // namespace

Report recordCard(const CardRecordFlags& flags) {
  Recipe recipe = loadRecipe(flags.recipe);
  // The card keeps what the recipe itself says. What the hardware adds only serves to judge it.
  Recipe copy = recipe;
  const ParallelLayout onHardware = resolveLayout(copy, flags.recipe, flags.hardware);
  const ParallelLayout layout = resolveLayout(recipe, flags.recipe);
  const RunReport report(flags.report.value_or(""));
  if (flags.output) requireReplaceable(*flags.output);

  Draft draft;
  LayoutCheck check = checkLayout(Sizes(onHardware));
  checkDeterministicMode(recipe, check);
  const std::vector<std::string> against = objections(report, recipe, onHardware);
  draft.addRules(check);
  draft.addParagraph("The report does not verify this recipe", against);
  draft.json.set("objections", against);
  if (!check.broken.empty() || !against.empty()) {
    Report refusal = draft.finish("card record", ExitCode::kFail, recipe.notes, "no card was written");
    if (flags.output) return refusal;
    // Standard output is probably on its way into a card's file.
    say(refusal.text);
    return {refusal.exit, "", refusal.json};
  }

  for (const FieldInfo& info : fields()) {
    if (layout.has(info.field, Basis::kAssumed)) {
      recipe.notes.push_back(fmt::format("the recipe does not give {}, so the card leaves it unknown", info.label));
    }
  }
  if (report.count("nodes") == 1) {
    const Given* pinned = findVariable(recipe.variables, "CROSSDOCK_PROVIDER");
    recipe.notes.push_back("the run stayed on one node and used no network" +
                           (pinned == nullptr
                                ? ""
                                : fmt::format(", so it shows nothing about the provider {} that the recipe pins",
                                              inQuotes(pinned->text))));
  } else if (const Node* loopback = report.find("fabric.loopback"); loopback != nullptr && loopback->boolean()) {
    recipe.notes.emplace_back("the run's nodes shared one machine, so it shows nothing about a network");
  }
  const Node card = cardOf(flags, recipe, layout, report);
  if (flags.hardware) {
    const std::string shortfall = shortfallOf(card.require("verification"), *flags.hardware);
    if (!shortfall.empty()) recipe.notes.push_back("the card will not pass a check: " + shortfall);
  }
  draft.json.set("path", flags.output);
  draft.json.set("card", card);
  if (!flags.output) {
    for (const std::string& note : recipe.notes) say(note);
    return {ExitCode::kPass, writeYaml(card), draft.finish("card record", ExitCode::kPass, recipe.notes).json};
  }
  writeFileAtomically(*flags.output, flags.output->ends_with(".json") ? writeJson(card) : writeYaml(card));
  return draft.finish("card record", ExitCode::kPass, recipe.notes, "wrote " + *flags.output);
}

}  // namespace crossdock::tools
