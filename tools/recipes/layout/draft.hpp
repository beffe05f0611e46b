#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "common/document/node.hpp"
#include "common/report.hpp"
#include "recipes/layout/rules.hpp"

namespace crossdock::tools {

/// A report about a recipe, in both forms, while its parts are added.
struct Draft {
  std::string text{};
  Node json = Node::map();

  /// A heading and indented lines, unless there are no lines.
  void addParagraph(std::string_view heading, const std::vector<std::string>& lines);
  void addRules(const LayoutCheck& check);
  /// `reason` follows the verdict.
  [[nodiscard]] Report finish(std::string_view command, ExitCode exit, const std::vector<std::string>& notes,
                              std::string_view reason = "");
};

}  // namespace crossdock::tools
