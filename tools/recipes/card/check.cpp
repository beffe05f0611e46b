#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <set>

#include "common/text.hpp"
#include "recipes/card/card.hpp"
#include "recipes/layout/compliance.hpp"
#include "recipes/layout/draft.hpp"
#include "recipes/layout/resolve.hpp"

namespace crossdock::tools {
namespace {

enum class Match : std::uint8_t {
  kSame,
  kDrift,
  kUnknown,    ///< The card does not state it.
  kMissing,    ///< The card states it, and the recipe has to but does not.
  kUnchecked,  ///< The card states it, and the recipe need not.
};

struct Comparison {
  std::string name;
  std::string label;
  Match match;
  std::string card;
  std::string recipe;
  std::string origin;
};

Match matchOf(const FieldInfo& info, const ParallelLayout& card, const ParallelLayout& recipe) {
  if (!card[info.field]) return Match::kUnknown;
  if (recipe.isCertain(info.field))
    return card.text(info.field) == recipe.text(info.field) ? Match::kSame : Match::kDrift;
  if (card.text(info.field) == "none") return Match::kSame;
  return info.role == FieldRole::kLayout ? Match::kMissing : Match::kUnchecked;
}

std::vector<Comparison> compareFields(const ParallelLayout& card, const ParallelLayout& recipe) {
  std::vector<Comparison> all;
  for (const FieldInfo& info : shownFields()) {
    const bool certain = recipe.isCertain(info.field);
    all.push_back({std::string(info.name), std::string(info.label), matchOf(info, card, recipe), card.text(info.field),
                   certain ? recipe.text(info.field) : "", certain ? recipe[info.field]->origin : ""});
  }
  return all;
}

void compareVariables(std::vector<Comparison>& all, const Environment& card, const Environment& recipe) {
  std::set<std::string> names;
  for (const Environment& side : {card, recordableVariables(recipe)}) {
    for (const auto& [name, value] : side) names.insert(name);
  }
  // It is compared as ranks per domain, however that is set.
  names.erase("NUM_OF_HYBRID_EP_RANKS_PER_NVLINK_DOMAIN");
  for (const std::string& name : names) {
    const Given* then = findVariable(card, name);
    const Given* now = findVariable(recipe, name);
    const auto shown = [&](const Given* value) {
      return value == nullptr ? "unset" : inQuotes(printable(name, value->text));
    };
    const bool same = then != nullptr && now != nullptr && then->text == now->text;
    all.push_back(
        {name, name, same ? Match::kSame : Match::kDrift, shown(then), shown(now), now == nullptr ? "" : now->origin});
  }
}

std::vector<std::string> those(const std::vector<Comparison>& all, Match match, std::string Comparison::*part) {
  std::vector<std::string> parts;
  for (const Comparison& one : all) {
    if (one.match == match) parts.push_back(one.*part);
  }
  return parts;
}

void addComparisons(Draft& draft, const std::vector<Comparison>& all) {
  constexpr std::array kWords{"same", "DRIFT", "unknown", "MISSING", "unchecked"};
  const auto orNull = [](const std::string& text) {
    return text.empty() ? Node() : parseInteger(text) ? Node(parseInteger(text)) : Node(text);
  };
  std::vector<std::vector<std::string>> rows{{"", "card", "recipe"}};
  Node list = Node::list();
  for (const Comparison& one : all) {
    const std::string word = kWords.at(static_cast<std::size_t>(one.match));
    list.add(Node::map({{"field", one.name},
                        {"status", folded(word)},
                        {"card", orNull(one.card)},
                        {"recipe", orNull(one.recipe)},
                        {"origin", orNull(one.origin)}}));
    if (one.match == Match::kUnknown || (one.match == Match::kSame && one.card == "none")) continue;
    rows.push_back(
        {one.label, one.card, one.recipe.empty() ? "-" : one.recipe,
         one.match == Match::kDrift && !one.origin.empty() ? fmt::format("{} ({})", word, one.origin) : word});
  }
  draft.text += formatTable(rows);
  draft.json.set("fields", list);
  for (const Match match : {Match::kDrift, Match::kMissing, Match::kUnchecked, Match::kUnknown}) {
    draft.json.set(folded(kWords.at(static_cast<std::size_t>(match))), those(all, match, &Comparison::name));
  }
  if (const auto unknown = those(all, Match::kUnknown, &Comparison::label); !unknown.empty()) {
    draft.addParagraph("Not stated by the card, and so unknown", {joined(unknown, ", ")});
  }
}

std::pair<ExitCode, std::string> judge(const Card& card, const std::vector<Comparison>& all, const LayoutCheck& check) {
  std::vector<std::string> drift;
  for (const Comparison& one : all) {
    if (one.match == Match::kDrift) drift.push_back(fmt::format("{} ({} -> {})", one.label, one.card, one.recipe));
  }
  if (!drift.empty()) {
    return {ExitCode::kFail,
            fmt::format("the recipe has drifted from the card in {}. It needs re-verification: run the "
                        "recipe as it is now, and record a new card",
                        joined(drift, ", "))};
  }
  const auto counts = [](const Comparison& one) {
    return one.match == Match::kMissing ||
           (one.match == Match::kSame && one.name != "gpus_per_node" && one.name != "world");
  };
  if (card.status == "verified" && std::ranges::none_of(all, counts)) {
    return {ExitCode::kInconclusive, "the card states nothing that could be compared, beyond numbers of GPUs"};
  }
  if (!check.broken.empty())
    return {ExitCode::kFail, "the recipe's layout is not valid; `crossdock layout` suggests others"};
  if (const auto missing = those(all, Match::kMissing, &Comparison::label); !missing.empty()) {
    return {ExitCode::kInconclusive,
            fmt::format("the card states {}, which the recipe lacks; give the whole saved config, or add overrides",
                        joined(missing, ", "))};
  }
  if (!card.shortfall.empty()) return {ExitCode::kInconclusive, card.shortfall};
  if (card.status != "verified") {
    return {ExitCode::kInconclusive,
            fmt::format("the card's status is {}, so it vouches for nothing", inQuotes(card.status))};
  }
  return {ExitCode::kPass, "the recipe matches all that the card states and that could be compared"};
}

}  // namespace

Report checkCard(const CardCheckFlags& flags) {
  Recipe recipe = loadRecipe(flags.recipe);
  Recipe onHardware = recipe;  // Resolving adds notes, which are wanted once.
  const ParallelLayout layout = resolveLayout(recipe, flags.recipe);
  CardChoice choice = flags.choice;
  choice.world = layout.number(LayoutField::kWorld);
  const std::string path = flags.card.value_or("");
  Card card = readCard(path, choice);

  std::vector<Comparison> all = compareFields(card.layout, layout);
  if (card.variables) compareVariables(all, *card.variables, recipe.variables);
  LayoutCheck check = checkLayout(Sizes(resolveLayout(onHardware, flags.recipe, card.hardware)));
  checkDeterministicMode(recipe, check);

  Draft draft{fmt::format("Card    {}{}{} ({}{}{})\nRecipe  {}\n\n", path, card.subject.empty() ? "" : " ",
                          card.subject, card.status, card.date.empty() ? "" : " ", card.date, recipe.name)};
  if (!card.run.empty()) draft.text.insert(draft.text.size() - 1, fmt::format("Run     {}\n", card.run));
  draft.json = Node::map({{"card", path},
                          {"run", Node::unlessEmpty(card.run)},
                          {"status", card.status},
                          {"date", Node::unlessEmpty(card.date)},
                          {"recipe", recipe.name}});
  addComparisons(draft, all);
  draft.addRules(check);
  card.notes.insert(card.notes.end(), recipe.notes.begin(), recipe.notes.end());
  const auto [exit, reason] = judge(card, all, check);
  if (exit == ExitCode::kPass && recipe.hasUnreadCode) {
    return draft.finish("card check", ExitCode::kInconclusive, card.notes,
                        "code that is not read could change the layout");
  }
  return draft.finish("card check", exit, card.notes, reason);
}

}  // namespace crossdock::tools
