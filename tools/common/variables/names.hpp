#pragma once

// The one table of names: who reads each, in which releases, and which are read no more.

#include <map>
#include <optional>
#include <string>
#include <string_view>

#include "common/variables/variables.hpp"

namespace crossdock::tools {

struct KnownName {
  Reader reader;
  /// The last release known to lack the name before it came, and the first known to lack it since. Zero if none is.
  Version absentUpTo{};
  Version absentFrom{};
};

struct RetiredName {
  std::string_view cause;
  std::string_view remedy;
};

[[nodiscard]] const std::map<std::string, KnownName, std::less<>>& knownNames();
[[nodiscard]] std::optional<RetiredName> findRetired(std::string_view name);
/// The start of `name` if that marks a family that is not listed in full, such as FI_VERBS_.
[[nodiscard]] std::optional<std::string_view> openFamilyOf(std::string_view name);
/// Whose name it would be, going by its prefix. Nothing if that reader's names are not listed.
[[nodiscard]] std::optional<Reader> readerOf(std::string_view name);
[[nodiscard]] std::string_view nameOf(Reader reader);

/// Adds what is wrong with the values.
void findConflicts(const VariableValues& values, std::vector<VariableProblem>& problems);

}  // namespace crossdock::tools
