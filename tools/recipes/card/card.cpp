#include "recipes/card/card.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <limits>

#include "common/document/document.hpp"
#include "common/text.hpp"
#include "recipes/layout/resolve.hpp"

namespace crossdock::tools {
namespace {

void readFields(ParallelLayout& layout, const Node& root) {
  for (const FieldInfo& info : shownFields()) {
    const Node* node = root.require(info.role == FieldRole::kShape ? "shape" : "layout").find(info.name);
    if (node == nullptr) continue;
    if (!node->isNull()) {
      layout[info.field] = FieldValue::read(info.field, *node);
    } else if (info.type == FieldType::kOptionalCount || info.type == FieldType::kStages) {
      layout[info.field] = FieldValue::none(node->place().describe());
    }
  }
}

std::string textOf(const Node& verification, std::string_view key) {
  const Node* node = verification.find(key);
  return node == nullptr ? "" : node->text();
}

bool isOnLoopback(const Node& verification) { return folded(textOf(verification, "loopback")) == "true"; }

std::string describeRun(const Node& verification) {
  std::vector<std::string> parts;
  for (const char* key : {"command", "ranks", "nodes", "device", "provider"}) {
    if (const std::string text = textOf(verification, key); !text.empty()) parts.push_back(key + (" " + text));
  }
  if (isOnLoopback(verification)) parts.emplace_back("on loopback");
  return joined(parts, ", ");
}

Card readCrossdockCard(const Node& root, const CardChoice& choice) {
  const Node& version = root.require("format_version");
  if (version.integer(1, std::numeric_limits<int>::max()) > kCardVersion) {
    version.reject(fmt::format("this card has format {}, and this release reads up to {}; upgrade Crossdock",
                               version.text(), kCardVersion));
  }
  if (choice.item || choice.variant) root.reject("this card records one run, so it takes no --item or --variant");
  const Node* hardware = root.find("hardware");
  const bool hasHardware = hardware != nullptr && !hardware->isNull();
  if (choice.hardware && hasHardware && folded(hardware->text()) != folded(*choice.hardware)) {
    hardware->reject(
        fmt::format("this card is for {}, not {}", inQuotes(hardware->text()), inQuotes(*choice.hardware)));
  }

  Card card{.date = root.require("date").scalar(), .variables = Environment()};
  const Node& verification = root.require("verification");
  card.run = describeRun(verification);
  if (hasHardware || choice.hardware) {
    card.shortfall = shortfallOf(verification, hasHardware ? hardware->text() : *choice.hardware);
  }
  if (verification.require("verdict").scalar() != "PASS" || !card.shortfall.empty()) card.status = "unverified";
  if (!hasHardware) {
    card.hardware = choice.hardware;
  } else if (isHardwareName(hardware->text())) {
    card.hardware = hardware->text();
  } else {
    card.notes.push_back(
        fmt::format("this release does not know the card's hardware, {}, and has not checked the layout against it",
                    inQuotes(hardware->text())));
  }
  readFields(card.layout, root);
  for (const Node& variable : root.require("environment").entries()) {
    (*card.variables)[variable.key()] = {variable.scalar(), variable.place().describe()};
  }
  // A misspelt field would otherwise go unchecked without a word.
  for (const Node& entry : root.require("layout").entries()) {
    const auto named = [&](const FieldInfo& info) { return info.name == entry.key(); };
    if (entry.key() == "dp" || entry.key() == "expert_dp" || std::ranges::any_of(fields(), named)) continue;
    card.notes.push_back(fmt::format("{}: this release does not know {}, and has not compared it",
                                     entry.place().describe(), inQuotes(entry.key())));
  }
  return card;
}

}  // namespace

bool isCrossdockCard(const Node& root) {
  const Node* format = root.find("format");
  return format != nullptr && format->text() == kCardFormat;
}

std::string shortfallOf(const Node& verification, std::string_view hardware) {
  const bool onCpus = folded(textOf(verification, "device")) == "cpu";
  if (!onCpus && !isOnLoopback(verification)) return "";
  return fmt::format("a run {} does not verify a cluster of {}; record one from that cluster",
                     onCpus ? "on CPUs" : "whose nodes shared one machine", inQuotes(hardware));
}

Card readCard(const std::string& path, const CardChoice& choice) {
  const Node root = readYaml(path);
  if (isCrossdockCard(root)) return readCrossdockCard(root, choice);
  if (root.find("items") != nullptr) return readBridgeCard(root, choice);
  root.reject(fmt::format("this is not a card: Crossdock's says \"format: {}\", and Megatron-Bridge's has \"items\"",
                          kCardFormat));
}

}  // namespace crossdock::tools
