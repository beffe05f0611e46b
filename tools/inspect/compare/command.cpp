// `compare`, and its report as text and as JSON.

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <filesystem>

#include "common/document/document.hpp"
#include "common/input/environment.hpp"

#include "common/text.hpp"
#include "inspect/compare/compare.hpp"

namespace crossdock::tools {
namespace {

/// A log may hold its run's configuration.
std::string shown(const std::string& key, const LoggedValue& value) {
  std::string name = key;
  std::ranges::replace_if(
      name, [](char c) { return c == '.' || c == '/' || c == '-' || c == ' '; }, '_');
  return notationOf(value.text) == Notation::kText ? printable(name, value.text) : value.text;
}

std::string listed(const std::vector<std::string>& keys) {
  constexpr std::size_t kMost = 40;
  std::vector<std::string> quoted;
  for (std::size_t i = 0; i < std::min(keys.size(), kMost); ++i) quoted.push_back(inQuotes(keys[i]));
  return joined(quoted, ", ") + (keys.size() > kMost ? fmt::format(" and {} more", keys.size() - kMost) : "");
}

std::string describeDifference(const Difference& difference, const Log& a, const Log& b) {
  const auto row = [&](const Log& log, const std::optional<LoggedValue>& value) -> std::vector<std::string> {
    if (!value) return {"missing", log.path()};
    const std::string text = shown(difference.key, *value);
    return {difference.key.empty()                ? "present"
            : notationOf(text) == Notation::kText ? inQuotes(text)
                                                  : text,
            value->line == 0 ? log.path() : fmt::format("{}, line {}", log.path(), value->line)};
  };
  return fmt::format("{}{}\n{}", difference.step.describe(),
                     difference.key.empty() ? "" : ", " + inQuotes(difference.key),
                     formatTable({row(a, difference.a), row(b, difference.b)}));
}

std::vector<std::string> notesOf(const Comparison& result, const Log& a, const Log& b) {
  std::vector<std::string> notes;
  if (!result.roundedKeys.empty()) {
    notes.push_back(fmt::format("Only printed digits could be compared for {}; log at full precision to compare bits",
                                listed(result.roundedKeys)));
  }
  if (result.notFinite > 0)
    notes.push_back(fmt::format("NaN or infinite in both logs: {}", counted(result.notFinite, "value")));
  if (result.verdict() == ExitCode::kInconclusive) notes.emplace_back("The logs hold no value to compare");
  std::error_code failure;
  if (std::filesystem::equivalent(a.path(), b.path(), failure)) notes.emplace_back("Both names lead to the same file");
  return notes;
}

std::string toText(const Comparison& result, const Log& a, const Log& b) {
  std::string text = fmt::format("{} of {} match, in {}\n", result.matching,
                                 counted(result.matching + result.differing, "value"), counted(result.steps, "step"));
  if (result.firstDifference) text += "First difference: " + describeDifference(*result.firstDifference, a, b);
  if (result.firstMissing) {
    text += fmt::format("Missing from one log: {} and {}. The first: {}", counted(result.missingSteps, "step"),
                        counted(result.missingValues, "further value"), describeDifference(*result.firstMissing, a, b));
  }
  if (!result.ignoredKeys.empty()) text += "Left out: " + listed(result.ignoredKeys) + '\n';
  for (const std::string& note : notesOf(result, a, b)) text += note + '\n';
  return text.append(verdictOf(result.verdict())) + '\n';
}

Node toNode(const std::optional<Difference>& difference) {
  if (!difference) return {};
  const Step& step = difference->step;
  const auto side = [&](const std::optional<LoggedValue>& value) {
    if (!value) return Node();
    return Node::map({{"value", difference->key.empty() ? Node() : Node(shown(difference->key, *value))},
                      {"line", value->line == 0 ? Node() : Node(value->line)}});
  };
  const Node number(Node::Kind::kNumber, fmt::format("{}", step.number));
  return Node::map({{"step", step.counted ? Node() : number},
                    {"record", step.counted ? number : Node()},
                    {"rank", step.rank < 0 ? Node() : Node(step.rank)},
                    {"key", difference->key.empty() ? Node() : Node(difference->key)},
                    {"a", side(difference->a)},
                    {"b", side(difference->b)}});
}

Node toNode(const Log& log) {
  constexpr std::array kFormats{"jsonl", "csv", "megatron"};
  return Node::map({{"path", log.path()},
                    {"format", kFormats.at(static_cast<std::size_t>(log.format()))},
                    {"steps", log.steps().size()}});
}

std::string toJson(const Comparison& result, const Log& a, const Log& b) {
  Node report = reportHead("compare", result.verdict());
  report.set("a", toNode(a));
  report.set("b", toNode(b));
  report.set("steps", result.steps);
  report.set("compared", result.matching + result.differing);
  report.set("matching", result.matching);
  report.set("differing", result.differing);
  report.set("missing_steps", result.missingSteps);
  report.set("missing_values", result.missingValues);
  report.set("not_finite", result.notFinite);
  report.set("first_difference", toNode(result.firstDifference));
  report.set("first_missing", toNode(result.firstMissing));
  report.set("ignored_keys", result.ignoredKeys);
  report.set("printed_digits_only", result.roundedKeys);
  report.set("notes", notesOf(result, a, b));
  return writeJson(report);
}

}  // namespace

Report runCompare(const CompareFlags& flags) {
  KeyTable keys;
  const Log a = readLog(flags.a.value_or(""), keys, flags.stepKey);
  const Log b = readLog(flags.b.value_or(""), keys, flags.stepKey);
  if (flags.stepKey && !a.sawFirstStepKey() && !b.sawFirstStepKey()) {
    rejectInput(
        fmt::format("--step is {}, but neither log has such a key; check its spelling", inQuotes(*flags.stepKey)));
  }
  const Comparison result = compareLogs(a, b, keys, flags.keys);
  return {result.verdict(), toText(result, a, b), toJson(result, a, b)};
}

}  // namespace crossdock::tools
