#pragma once

// Which environment variables anything reads, which have outlived their reader, and which contradict each other.

#include <algorithm>
#include <cstdint>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "common/version.hpp"

namespace crossdock::tools {

using VariableValues = std::map<std::string, std::string>;

[[nodiscard]] bool listHas(const auto& list, const auto& item) {
  return std::find(list.begin(), list.end(), item) != list.end();
}

enum class Severity : std::uint8_t { kNote, kWarning, kError };
/// "note", "warning" or "error".
[[nodiscard]] std::string_view nameOf(Severity severity);

/// The software whose variables are listed.
enum class Reader : std::uint8_t { kCrossdock, kNccl, kOfiPlugin, kLibfabric, kTcpxoPlugin, kOther };

/// What is known of an installed reader. Without it, a name counts as read if any listed release reads it.
struct InstalledReader {
  std::optional<Version> version{};
  std::set<std::string> names{};  ///< Those that the library itself holds. It outranks the lists.
};
using InstalledReaders = std::map<Reader, InstalledReader>;

struct VariableProblem {
  enum class Kind : std::uint8_t {
    kUnknown,   ///< No list has the name.
    kNoEffect,  ///< Retired, or meant for another release or backend.
    kConflict,  ///< It contradicts another variable, or is known to do harm.
    kBadValue,
  };
  Kind kind;
  Severity severity;
  std::string variable;
  std::string message;  ///< Names the variable, and never holds a secret.
  std::string remedy;
};

/// Judges Crossdock's, NCCL's, its plugins' and libfabric's variables, and passes over all others. Touches no file.
[[nodiscard]] std::vector<VariableProblem> checkVariables(const VariableValues& values,
                                                          const InstalledReaders& installed = {});

/// Whether the name belongs to Crossdock, NCCL, a plugin, libfabric, NVSHMEM, UCX or DeepEP, be it real or not.
[[nodiscard]] bool isTransportVariable(std::string_view name);
/// The listed name that `name` most likely misspells, if one is near.
[[nodiscard]] std::optional<std::string> nearestVariable(std::string_view name);
/// NAME=value for a message: quoted if need be, and without the value if that may be a secret.
[[nodiscard]] std::string showVariable(std::string_view name, std::string_view value);

/// Without surrounding blanks; empty if unset.
[[nodiscard]] std::string_view valueOf(const VariableValues& values, const std::string& name);
/// "efa", "verbs" or "tcp" for any spelling of one of Crossdock's providers, and otherwise "".
[[nodiscard]] std::string providerFamily(std::string_view provider);
/// Whether FI_PROVIDER leaves a provider of that family visible.
[[nodiscard]] bool libfabricAllows(const VariableValues& values, std::string_view family);

}  // namespace crossdock::tools
