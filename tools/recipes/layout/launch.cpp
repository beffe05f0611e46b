#include "recipes/layout/megatron_flags.hpp"

#include <fmt/core.h>

#include <algorithm>

#include "common/document/document.hpp"
#include "common/text.hpp"
#include "recipes/layout/overrides.hpp"
#include "recipes/shell/doubt.hpp"

namespace crossdock::tools {
namespace {

constexpr std::string_view kNotMegatron =
    "this does not train with Megatron's own engine, and no other's layout is read";

bool mentions(std::string_view text, std::string_view part) { return text.find(part) != std::string_view::npos; }

Dialect dialectOfWords(std::span<const Node> words) {
  for (const Node& word : words) {
    if (pathOf(word.text()).starts_with("actor_rollout_ref.")) return Dialect::kVerl;
    if (word.text().starts_with("verl.trainer.") && mentions(word.text(), "sft")) return Dialect::kVerlSft;
  }
  return Dialect::kMegatronFlags;
}

/// Whether the program, or the module or file that it runs, has one of these in its name.
bool runsAny(std::span<const Node> words, std::initializer_list<std::string_view> parts) {
  for (std::size_t at = 0; at < words.size(); ++at) {
    const std::string& text = words[at].text();
    if (at > 0 && !text.ends_with(".py") && words[at - 1].text() != "-m") continue;
    const std::string_view name = std::string_view(text).substr(text.rfind('/') + 1);
    if (std::ranges::any_of(parts, [&](std::string_view part) { return mentions(name, part); })) return true;
  }
  return false;
}

/// Other programs take some of the same flags. Only the most likely commands count.
int likelihoodOf(const Invocation& invocation) {
  const std::vector<Node> words = separated(invocation.words);
  if (dialectOfWords(words) != Dialect::kMegatronFlags) return 3;
  if (runsAny(words, {"sglang", "vllm", "grep", "pkill"})) return 0;
  if (!hasFlagOf(FlagOwner::kMegatron, words)) return hasFlagOf(FlagOwner::kLauncher, words) ? 1 : 0;
  return runsAny(words, {"convert", "preprocess", "merge"}) ? 2 : 3;
}

/// A line that starts with a flag was meant to continue the one before it.
void mendLines(Script& script, bool isPasted) {
  std::vector<Invocation> whole;
  const auto isLoose = [](const Invocation& invocation) {
    const std::vector<Node> first = separated(std::span(invocation.words).first(1));
    return !first.empty() && (first[0].text().starts_with("--") || isOverride(first[0].text()));
  };
  for (Invocation& invocation : script.invocations) {
    if (whole.empty() || !isLoose(invocation)) {
      whole.push_back(std::move(invocation));
    } else if (isPasted || isLoose(whole.back())) {
      whole.back().words.insert(whole.back().words.end(), invocation.words.begin(), invocation.words.end());
    } else {
      script.notes.push_back(invocation.words[0].place().describe() +
                             ": no backslash joins this to the command before it, so it does not count");
    }
  }
  script.invocations = std::move(whole);
}

/// verl keeps its defaults in files of its own, and takes Hydra's overrides of them.
void readVerl(Recipe& recipe, LaunchLine& line, const Place& place) {
  const std::vector<std::string> known = knownPaths(recipe.dialect);
  for (const Node& word : line.overrides) {
    std::string text = withoutMarks(word.text());
    const std::string key(pathOf(text));
    const bool isSection = mentions(text, "={") && std::ranges::any_of(known, [&](const std::string& path) {
                             return path.starts_with(key + '.');
                           });
    // Unlike YAML, Hydra needs no blank after a colon.
    if (isSection) text = joined(splitList(text, ':'), ": ");
    const bool matters = std::ranges::count(known, key) > 0;
    if (!isKnown(word.text().substr(0, word.text().find('='))) && mentions(key, "megatron")) requireSettled(word, key);
    if (matters && !isSettled(word, key, recipe.dialect, key, recipe.notes)) {
      setPath(recipe.config, key, {Node::Kind::kNull, "", word.place()});
    } else if (matters || text.starts_with('~') || isSection) {
      requireSettled(word, key);
      forceOverride(recipe.config, text, word.place());
    } else if (key.starts_with("ray_kwargs.") && mentions(key, ".env_vars.")) {
      forceOverride(recipe.config, text.substr(text.find(".env_vars.") + 1), word.place());
    } else {
      setPath(recipe.config, key, {Node::Kind::kString, text.substr(text.find('=') + 1), word.place()});
    }
  }
  const bool isSft = recipe.dialect == Dialect::kVerlSft;
  // A word without a dot was taken for a variable, but here it chooses one of Hydra's groups.
  const Node* engine = recipe.valueAt(isSft ? "env_vars.engine" : "env_vars.model_engine");
  if (engine == nullptr) engine = recipe.valueAt("actor_rollout_ref.actor.strategy");
  const std::string config = withoutMarks(line.configName.text());
  const bool hasKeys = !isSft && recipe.valueAt("actor_rollout_ref.actor.megatron") != nullptr;
  if (engine != nullptr ? engine->text() != "megatron" : !hasKeys && !mentions(config, "megatron")) {
    place.reject(kNotMegatron);
  }
  // These are verl's own, and leave the layout at its defaults.
  constexpr std::array kPlain{"ppo_trainer", "ppo_megatron_trainer", "dapo_megatron_trainer",
                              "fully_async_ppo_megatron_trainer", "sft_trainer"};
  if (!config.empty() && std::ranges::none_of(kPlain, [&](const char* name) { return config.starts_with(name); })) {
    recipe.isPartial = true;
    recipe.notes.push_back(fmt::format("{}: the config {} is not read, so what it may set is only assumed",
                                       place.describe(), inQuotes(config)));
  }
}

Recipe recipeOfCommand(const std::string& name, const Invocation& invocation, bool hasUnreadCode) {
  const std::vector<Node> words = separated(invocation.words);
  for (const Node& word : words) {
    if (word.text() == "--recipe") refusePython(word.place().describe() + ": what --recipe names");
  }
  LaunchLine line = readLaunchLine(invocation);
  Recipe recipe{name, dialectOfWords(words), std::move(line.config), {}, std::move(line.notes)};
  recipe.isPartial = invocation.isUnreadScript || (hasUnreadCode && line.hasUnseenWords);
  recipe.hasUnreadCode = hasUnreadCode || invocation.isUnreadScript;
  if (recipe.dialect != Dialect::kMegatronFlags) {
    readVerl(recipe, line, words[0].place());
    return recipe;
  }
  if (!line.backend.isNull()) {
    requireSettled(line.backend, "--train-backend");
    if (line.backend.text() != "megatron") line.backend.reject(kNotMegatron);
  }
  const std::vector<std::string> known = knownPaths(recipe.dialect);
  for (const Node& word : line.overrides) {
    if (std::ranges::count(known, pathOf(word.text())) > 0) requireSettled(word, pathOf(word.text()));
    applyOverride(recipe.config, withoutMarks(word.text()), recipe.dialect);
  }
  return recipe;
}

void requireSameLayout(const Recipe& first, const Place& firstPlace, const Recipe& other, const Place& otherPlace) {
  const auto written = [](const Node* node) { return node == nullptr ? "" : writeJson(*node); };
  for (const std::string& path : knownPaths(first.dialect)) {
    if (first.dialect == other.dialect && written(first.valueAt(path)) == written(other.valueAt(path))) continue;
    otherPlace.reject(
        fmt::format("this launch differs in {} from another, at {}; give a copy of the script with only one",
                    path.substr(path.rfind('.') + 1), firstPlace.describe()));
  }
}

}  // namespace

void refusePython(const std::string& path) {
  rejectInput(fmt::format(
      "{} is a Python recipe, and reading it would mean running it. Dump it to YAML and give that file: add "
      "logger.save_config_filepath=recipe.yaml to its launch line, call .to_yaml(\"recipe.yaml\") on the config that "
      "it returns, or take run_config.yaml from one of its checkpoints",
      path));
}

Recipe recipeOfScript(const std::string& name, Script script, std::span<const Node> more, bool isPasted) {
  constexpr std::size_t kMostLaunches = 256;
  mendLines(script, isPasted);
  std::vector<Invocation> launches;
  int best = 1;
  for (Invocation& invocation : script.invocations) {
    const int likelihood = likelihoodOf(invocation);
    if (likelihood > best) launches.clear();
    if (likelihood >= best) launches.push_back(std::move(invocation));
    best = std::max(best, likelihood);
  }
  if (launches.empty()) launches.emplace_back();
  for (Invocation& launch : launches) launch.words.insert(launch.words.end(), more.begin(), more.end());
  if (likelihoodOf(launches[0]) < 2 && script.failure)
    script.failure->reject("the script fails here, before any launch");
  if (launches.size() > kMostLaunches) rejectInput(fmt::format("{} has more than {} launches", name, kMostLaunches));

  Recipe recipe = recipeOfCommand(name, launches[0], script.hasUnreadCode);
  // A launcher's flags alone would pass for a layout of all ones.
  if (likelihoodOf(launches[0]) < 2 && recipe.config.find("model") == nullptr) {
    rejectInput(
        fmt::format("{} has none of Megatron's flags for a layout, such as --expert-model-parallel-size, and is "
                    "not YAML{}",
                    name, script.notes.empty() ? "" : ". " + script.notes.back()));
  }
  for (const Invocation& other : std::span(launches).subspan(1)) {
    requireSameLayout(recipe, launches[0].words[0].place(), recipeOfCommand(name, other, script.hasUnreadCode),
                      other.words[0].place());
  }
  recipe.notes.insert(recipe.notes.begin(), script.notes.begin(), script.notes.end());
  return recipe;
}

}  // namespace crossdock::tools
