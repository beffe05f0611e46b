#include "recipes/card/card.hpp"

#include <fmt/core.h>

#include <algorithm>

#include "common/text.hpp"
#include "recipes/layout/megatron_flags.hpp"
#include "recipes/layout/overrides.hpp"
#include "recipes/layout/resolve.hpp"
#include "recipes/shell/doubt.hpp"

namespace crossdock::tools {
namespace {

using enum LayoutField;

/// One run that a card describes. A variant or a point takes what it does not say from the entry that holds it.
struct Run {
  std::string item;
  std::string hardware;
  std::string variant;
  const Node* own;
  const Node* holder;

  [[nodiscard]] const Node* find(std::string_view key) const {
    for (const Node* section : {own, holder}) {
      if (const Node* node = section->find(key); node != nullptr && !node->isNull()) return node;
    }
    return nullptr;
  }
  [[nodiscard]] std::string status() const {
    if (find("status") == nullptr) own->reject("this entry has no \"status\"; add it");
    return find("status")->scalar();
  }
  [[nodiscard]] std::string flags() const {
    return fmt::format("--item {}{}{}", item, hardware.empty() ? "" : " --hardware " + hardware,
                       variant.empty() ? "" : " --variant " + variant);
  }
};

void addRuns(std::vector<Run>& runs, const std::string& item, const std::string& hardware, const Node& entry) {
  const Node* variants = entry.find("variants");
  const Node* points = entry.find("points");
  if (variants != nullptr && !variants->children().empty()) {
    for (const Node& variant : variants->entries()) runs.push_back({item, hardware, variant.key(), &variant, &entry});
  } else if (points != nullptr && !points->children().empty()) {
    for (const Node& point : points->items()) {
      runs.push_back({item, hardware, point.require("num_gpus").scalar(), &point, &entry});
    }
  } else {
    runs.push_back({item, hardware, "", &entry, &entry});
  }
}

std::vector<Run> runsOf(const Node& items) {
  std::vector<Run> runs;
  for (const Node& item : items.entries()) {
    if (item.find("status") != nullptr) {
      addRuns(runs, item.key(), "", item);
      continue;
    }
    for (const Node& entry : item.entries()) addRuns(runs, item.key(), entry.key(), entry);
  }
  if (runs.empty()) items.reject("the card has no items");
  return runs;
}

[[noreturn]] void askForChoice(const Node& items, std::string_view problem, const std::vector<Run>& runs) {
  constexpr std::size_t kMostListed = 60;
  std::string message = fmt::format("{}; choose one of", problem);
  for (std::size_t at = 0; at < std::min(runs.size(), kMostListed); ++at) {
    message += fmt::format("\n  {}  ({})", runs[at].flags(), runs[at].status());
  }
  items.reject(message);
}

Run chooseRun(const Node& items, const CardChoice& choice) {
  std::vector<Run> runs = runsOf(items);
  const auto narrow = [&](const auto& keeps) {
    if (std::ranges::none_of(runs, keeps)) return false;
    std::erase_if(runs, [&](const Run& run) { return !keeps(run); });
    return true;
  };
  const auto require = [&](const char* flag, const Flag& wanted, std::string Run::*part) {
    // An item that is not tied to hardware holds for any.
    const auto matches = [&](const Run& run) {
      const bool any = part == &Run::hardware && choice.item && (run.hardware.empty() || run.hardware == "all");
      return any || folded(run.*part) == folded(*wanted);
    };
    if (wanted && !narrow(matches))
      askForChoice(items, fmt::format("nothing matches {} {}", flag, inQuotes(*wanted)), runs);
  };
  require("--item", choice.item, &Run::item);
  require("--hardware", choice.hardware, &Run::hardware);
  require("--variant", choice.variant, &Run::variant);

  const std::vector<Run> matching = runs;
  if (choice.item) narrow([&](const Run& run) { return parseInteger(run.variant) == choice.world; });
  narrow([](const Run& run) { return run.status() == "verified"; });
  if (runs.size() > 1) askForChoice(items, "the card holds several runs", matching);
  return runs.front();
}

/// The first command is the one that runs the layout; a second only reloads its result.
ParallelLayout commandLayout(const Run& run) {
  const Node* command = run.find("command");
  if (const Node* several = run.find("commands");
      command == nullptr && several != nullptr && !several->items().empty()) {
    command = &several->items().front();
  }
  if (command == nullptr) return {};
  Invocation all;
  for (const Invocation& each : readScript(command->scalar(), command->place(), false).invocations) {
    for (const Node& word : each.words) all.words.emplace_back(word.kind(), withoutMarks(word.text()), word.place());
    all.variables = each.variables;
  }
  LaunchLine line = readLaunchLine(all);
  for (const Node& word : line.overrides) forceOverride(line.config, word.text(), word.place());
  return statedLayout({.config = std::move(line.config)});
}

}  // namespace

Card readBridgeCard(const Node& root, const CardChoice& choice) {
  const Run run = chooseRun(root.require("items"), choice);
  Card card{.subject = run.flags(), .status = run.status(), .layout = commandLayout(run)};
  if (const Node* date = run.find("last_verified")) card.date = date->scalar();

  const auto take = [&](LayoutField field, const Node* node) {
    if (node != nullptr && !node->isNull()) card.layout.fill(field, FieldValue::read(field, *node));
  };
  take(kWorld, run.find("num_gpus"));
  take(kGbs, run.find("global_batch_size"));
  if (const Node* features = run.find("enabled_features")) {
    take(kCp, features->find("context_parallel_size"));
    take(kBackend, features->find("moe_dispatcher"));
  }
  if (const auto& backend = card.layout[kBackend])
    card.layout.fill(kDispatcher, {0, "flex " + backend->text, backend->origin});
  if (const Node* prose = run.find("expected_result")) addFromProse(card.layout, *prose, card.notes);
  return card;
}

}  // namespace crossdock::tools
