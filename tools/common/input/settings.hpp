#pragma once

// Values from flags and variables, and the record of where each came from.

#include <cstdint>
#include <initializer_list>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "crossdock/group.hpp"

namespace crossdock::tools {

/// A flag's value as it was typed, or nothing.
using Flag = std::optional<std::string>;

/// Text from the user, with the flag, variable or file that gave it.
struct Given {
  std::string text;
  std::string origin;

  /// These throw kInvalidArgument.
  [[nodiscard]] std::int64_t integer(std::int64_t least, std::int64_t most) const;
  [[nodiscard]] double seconds() const;
  /// The one of `names` that the text spells, whatever its case and punctuation.
  [[nodiscard]] std::string choice(const std::vector<std::string_view>& names) const;
};

[[nodiscard]] std::optional<Given> fromFlag(std::string_view name, const Flag& flag);
/// Nothing if the variable is unset or blank.
[[nodiscard]] std::optional<Given> fromVariable(const std::string& name);
[[nodiscard]] Given flagOrDefault(std::string_view name, const Flag& flag, std::string_view fallback);

struct Setting {
  std::string name;
  std::string value;
  std::string origin;
  bool shared = true;  ///< All ranks must have the same value.
};

/// What a run really uses.
struct Settings {
  std::vector<Setting> values;
  std::vector<std::string> notes;  ///< What was given but has no effect, or was adapted.

  /// These parse `given`, record it under `name` and return it.
  std::int64_t addInteger(const std::string& name, const Given& given, std::int64_t least, std::int64_t most);
  std::string addChoice(const std::string& name, const Given& given, const std::vector<std::string_view>& names);

  /// The first of `candidates` that is present, with a note for each later one that says otherwise.
  [[nodiscard]] std::optional<Given> firstOf(std::initializer_list<std::optional<Given>> candidates);

  [[nodiscard]] std::string describe() const;
};

/// Collective. Throws kMismatch on all ranks, naming a rank and a setting that differs from most ranks'.
void requireSameSettings(const Group& group, const Settings& settings);

}  // namespace crossdock::tools
