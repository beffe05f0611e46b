#pragma once

// A healthy machine made of files, with its libraries and variables, in which a test then plants a fault.

#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "program.hpp"

namespace crossdock::tools {

class Site {
 public:
  /// `profile` is a built-in one whose variables are in place, or "" for a laptop.
  explicit Site(const std::string& profile);

  /// Takes changes with " | " between. In them, @ stands for the folder of fake libraries and ~ for the root.
  ///   NAME=value   sets a variable           -NAME    unsets it        ^folder  puts a fake first on the path
  ///   /path<text   writes a file             -/path   removes it       --flag [value]
  Site& change(std::string_view changes);
  [[nodiscard]] std::string expand(std::string_view text) const;

  [[nodiscard]] std::unique_ptr<Program> start(const Variables& more = {}, bool json = true) const;
  [[nodiscard]] Ended examine() const { return start()->wait(); }
  [[nodiscard]] const std::string& root() const { return root_.path(); }

 private:
  void addInterface(const std::string& name, const std::string& busAddress);
  void addPort(const std::string& device, const std::string& layer, const std::string& rate);
  void addRoce();

  TempFolder root_;
  Variables variables_;
  std::vector<std::string> words_;
};

/// A line for each finding in a JSON report: "severity check: message => remedy". "unverified" stands for that kind.
[[nodiscard]] std::vector<std::string> findingsIn(const Ended& ended);
/// Whether some line holds all the parts of `pattern`, which has " * " between them, in order.
[[nodiscard]] ::testing::AssertionResult anyMatches(const std::vector<std::string>& lines, const std::string& pattern);

}  // namespace crossdock::tools
