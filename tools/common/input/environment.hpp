#pragma once

// A set of environment variables as a value, each with its origin.

#include <cstddef>
#include <functional>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "common/input/settings.hpp"

namespace crossdock::tools {

/// The origin of whatever the program inherited.
inline constexpr std::string_view kUserOrigin = "user";
inline constexpr std::string_view kRedacted = "<redacted>";
/// Linux starts no program with a longer variable.
inline constexpr std::size_t kMaxValueBytes = 128 << 10;

/// Ordered by name. A variable that is set to nothing is still set.
using Environment = std::map<std::string, Given, std::less<>>;

[[nodiscard]] Environment processEnvironment();
/// Each variable as NAME=value.
[[nodiscard]] std::vector<std::string> entriesOf(const Environment& environment);
/// As exec wants them, with a null pointer at the end.
[[nodiscard]] std::vector<char*> pointersTo(std::vector<std::string>& words);
/// Null if the variable is unset.
[[nodiscard]] const Given* findVariable(const Environment& environment, std::string_view name);

/// Whether a shell can set it: letters, digits and underscores, with no digit first.
[[nodiscard]] bool isVariableName(std::string_view name);

/// Whether the value must never be printed or stored: the name speaks of a token, key or password, or the value is
/// a URL with credentials in it.
[[nodiscard]] bool isSecret(std::string_view name, std::string_view value = "");
/// The value, or kRedacted.
[[nodiscard]] std::string printable(std::string_view name, std::string_view value);

/// One word that any POSIX shell reads as exactly `text`.
[[nodiscard]] std::string shellQuoted(std::string_view text);

/// Whether the variable holds places to search, separated by colons.
[[nodiscard]] bool isPathList(std::string_view name);
/// The elements between separators, empty ones included. Empty text has none.
[[nodiscard]] std::vector<std::string> splitList(std::string_view text, char separator);
/// `front`, then `back`, each element once. Empty elements, which mean the working directory, are dropped.
[[nodiscard]] std::string joinPathLists(std::string_view front, std::string_view back);

}  // namespace crossdock::tools
