#pragma once

#include <functional>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace crossdock::tools::job {

/// One process's variables. A blank value counts as unset.
class Environment {
 public:
  Environment() = default;
  /// Takes NAME=VALUE entries.
  explicit Environment(const std::vector<std::string>& entries);

  /// Without surrounding blanks; empty if unset.
  [[nodiscard]] std::string_view text(std::string_view name) const;
  [[nodiscard]] bool has(std::string_view name) const { return !text(name).empty(); }
  /// Throws kInvalidArgument unless the variable is unset or a whole number from `least` to `most`.
  [[nodiscard]] std::optional<int> number(std::string_view name, int least, int most) const;
  /// NAME=VALUE, for messages.
  [[nodiscard]] std::string quote(std::string_view name) const;

 private:
  std::map<std::string, std::string, std::less<>> values_;
};

/// Where a process's variables came from.
struct Lineage {
  Environment own;
  /// What the parent, the grandparent and so on were started with, as far as they can be read.
  std::vector<Environment> ancestors{};
  /// The process at the other end of PMI_FD, or 0. MPICH gives a job no other name.
  int pmiServer = 0;
};

[[nodiscard]] Lineage readLineage();

/// Nothing unless all of `text` is a decimal number that fits.
[[nodiscard]] std::optional<int> parseInt(std::string_view text);

}  // namespace crossdock::tools::job
