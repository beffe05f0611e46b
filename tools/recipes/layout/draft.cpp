#include "recipes/layout/draft.hpp"

#include <fmt/core.h>

#include "common/document/document.hpp"
#include "common/report.hpp"
#include "common/text.hpp"

namespace crossdock::tools {

void Draft::addParagraph(std::string_view heading, const std::vector<std::string>& lines) {
  if (!lines.empty()) text += fmt::format("{}{}\n  {}\n", text.empty() ? "" : "\n", heading, joined(lines, "\n  "));
}

void Draft::addRules(const LayoutCheck& check) {
  const auto add = [&](const char* key, const char* heading, const std::vector<RuleOutcome>& outcomes) {
    Node& list = json.set(key, Node::list());
    std::vector<std::string> lines;
    for (const RuleOutcome& outcome : outcomes) {
      list.add(Node::map({{"rule", outcome.rule}, {"message", outcome.message}}));
      lines.push_back(outcome.rule + ": " + outcome.message);
    }
    addParagraph(heading, lines);
  };
  json.set("passed", check.passed);
  add("skipped", "Rules not checked", check.skipped);
  add("problems", "Broken rules", check.broken);
}

Report Draft::finish(std::string_view command, ExitCode exit, const std::vector<std::string>& notes,
                     std::string_view reason) {
  addParagraph("Notes", notes);
  Node all = reportHead(command, exit);
  if (!reason.empty()) all.set("reason", reason);
  for (const Node& field : json.children()) all.set(field.key(), field);
  all.set("notes", notes);
  return {exit, fmt::format("{}\n{}{}{}\n", text, verdictOf(exit), reason.empty() ? "" : ": ", reason), writeJson(all)};
}

}  // namespace crossdock::tools
