#include "common/variables/variables.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <cctype>

#include "common/input/environment.hpp"
#include "common/input/spelling.hpp"
#include "common/text.hpp"

#include "common/variables/names.hpp"

namespace crossdock::tools {
namespace {

using Kind = VariableProblem::Kind;

std::string inCapitals(std::string_view text) {
  std::string result(text);
  std::ranges::transform(result, result.begin(), [](unsigned char c) { return std::toupper(c); });
  return result;
}

std::optional<std::string> nearestWithin(std::string_view name, std::size_t limit) {
  static const std::vector<std::string> names = [] {
    std::vector<std::string> all;
    for (const auto& entry : knownNames()) all.push_back(entry.first);
    return all;
  }();
  return tools::nearestName(inCapitals(name), names, limit);
}

std::vector<std::string> sortedWords(std::string_view name) {
  std::vector<std::string> words = splitList(inCapitals(name), '_');
  std::ranges::sort(words);
  return words;
}

VariableProblem unknown(const std::string& name, std::string_view reader, const std::optional<std::string>& nearest) {
  // Without its value: the name may be a misspelling of a secret's.
  return {Kind::kUnknown, Severity::kWarning, name,
          fmt::format("{} is not a variable that {} is known to read, so it probably has no effect", name, reader),
          nearest ? fmt::format("did you mean {}? Otherwise remove it", *nearest) : "check its spelling, or remove it"};
}

/// A slip in the prefix itself, as in NCLL_DEBUG or nccl_debug.
std::optional<VariableProblem> judgeForeign(const std::string& name) {
  // RCCL, HCCL and oneCCL have real names that are one letter from NCCL's.
  const bool relative = name.starts_with("CCL_") || (name.find("CCL_") == 1 && std::isupper(name[0] & 0xff) != 0);
  const bool resembles = folded(name).find_first_of("cf") < 3;
  if (relative || !resembles || name.size() < 9) return std::nullopt;
  const auto nearest = nearestWithin(name, 1);
  if (!nearest || knownNames().at(*nearest).reader == Reader::kOther) return std::nullopt;
  return unknown(name, nameOf(knownNames().at(*nearest).reader), nearest);
}

std::optional<VariableProblem> judgeRelease(const std::string& name, const std::string& value, const KnownName& known,
                                            const InstalledReaders& installed) {
  const auto reader = installed.find(known.reader);
  if (reader == installed.end() || !reader->second.version) return std::nullopt;
  const Version& version = *reader->second.version;
  const bool early = known.absentUpTo != Version{} && version <= known.absentUpTo;
  const bool late = known.absentFrom != Version{} && version >= known.absentFrom;
  if (!early && !late) return std::nullopt;
  return VariableProblem{
      Kind::kNoEffect, Severity::kWarning, name,
      fmt::format("{} has no effect: the installed {} {} is too {} to read it", showVariable(name, value),
                  nameOf(known.reader), version.text(), early ? "old" : "new"),
      early ? fmt::format("remove it, or install a release after {}", known.absentUpTo.text())
            : "remove it wherever it is set"};
}

/// Whether the installed libraries have told all of a family's names, so that any other is wrong.
bool listsFamily(const InstalledReaders& installed, std::string_view prefix) {
  const auto libfabric = installed.find(Reader::kLibfabric);
  if (libfabric == installed.end()) return false;
  const auto next = libfabric->second.names.lower_bound(std::string(prefix));
  return next != libfabric->second.names.end() && next->starts_with(prefix);
}

std::optional<VariableProblem> judgeName(const std::string& name, const std::string& value,
                                         const InstalledReaders& installed) {
  const auto holds = [&](const auto& reader) { return reader.second.names.contains(name); };
  if (std::ranges::any_of(installed, holds)) return std::nullopt;
  if (const auto retired = findRetired(name)) {
    return VariableProblem{Kind::kNoEffect, Severity::kWarning, name,
                           fmt::format("{} has no effect: {}", showVariable(name, value), retired->cause),
                           std::string(retired->remedy)};
  }
  if (const auto known = knownNames().find(name); known != knownNames().end()) {
    return judgeRelease(name, value, known->second, installed);
  }
  const auto reader = readerOf(name);
  if (!reader) return judgeForeign(name);
  if (const auto family = openFamilyOf(name); family && !listsFamily(installed, *family)) return std::nullopt;
  return unknown(name, nameOf(*reader), nearestVariable(name));
}

}  // namespace

std::string_view nameOf(Severity severity) {
  return severity == Severity::kError ? "error" : severity == Severity::kWarning ? "warning" : "note";
}

std::vector<VariableProblem> checkVariables(const VariableValues& values, const InstalledReaders& installed) {
  std::vector<VariableProblem> problems;
  for (const auto& [name, value] : values) {
    if (auto problem = judgeName(name, value, installed)) problems.push_back(std::move(*problem));
  }
  findConflicts(values, problems);
  // A name that does harm is known after all.
  const std::vector<VariableProblem> all = problems;
  std::erase_if(problems, [&](const VariableProblem& problem) {
    return std::ranges::any_of(all, [&](const VariableProblem& other) {
      return other.variable == problem.variable && other.severity > problem.severity;
    });
  });
  return problems;
}

bool isTransportVariable(std::string_view name) {
  return readerOf(name) || name.starts_with("NVSHMEM_") || name.starts_with("UCX_") || name.starts_with("EP_");
}

std::optional<std::string> nearestVariable(std::string_view name) {
  if (auto slip = nearestWithin(name, 2)) return slip;
  // Next, the same words in another order, and then with one word more, as NCCL_IB_TIMEOUT is to NCCL_TIMEOUT.
  const std::vector<std::string> words = sortedWords(name);
  for (const std::size_t extra : {0, 1}) {
    for (const auto& entry : knownNames()) {
      const std::vector<std::string> theirs = sortedWords(entry.first);
      const bool includes = std::includes(theirs.begin(), theirs.end(), words.begin(), words.end());
      if (includes && theirs.size() == words.size() + extra) return entry.first;
    }
  }
  return nearestWithin(name, name.size() / 4);
}

std::string showVariable(std::string_view name, std::string_view value) {
  if (isSecret(name, value)) return fmt::format("{}={}", name, kRedacted);
  const auto plain = [](unsigned char c) { return std::isgraph(c) != 0 && c != '"'; };
  const bool bare = !value.empty() && value.size() <= 200 && std::ranges::all_of(value, plain);
  return fmt::format("{}={}", name, bare ? std::string(value) : inQuotes(value));
}

std::string_view valueOf(const VariableValues& values, const std::string& name) {
  const auto found = values.find(name);
  return found == values.end() ? std::string_view() : trimmed(found->second);
}

std::string providerFamily(std::string_view provider) {
  const std::string name = folded(provider);
  if (name == "efa" || name == "efadirect") return "efa";
  if (name == "verbs" || name == "verbsofirxm") return "verbs";
  // Beside NCCL, TCP carries all but the rows.
  return name == "nccl" || name == "tcp" || name == "net" || name == "tcpofirxm" ? "tcp" : "";
}

bool libfabricAllows(const VariableValues& values, std::string_view family) {
  const std::string_view filter = valueOf(values, "FI_PROVIDER");
  const bool excludes = filter.starts_with('^');
  if (filter.empty()) return true;
  std::string list(filter.substr(excludes ? 1 : 0));
  // tcp;ofi_rxm serves TCP, but verbs is used without such a layer, and libfabric matches whole names.
  if (family != "verbs") std::ranges::replace(list, ';', ',');
  const std::vector<std::string> names = splitList(list, ',');
  // "net" is another provider of the tcp family, so excluding it leaves "tcp".
  const bool named = std::ranges::any_of(names, [&](const std::string& name) {
    return excludes || family == "verbs" ? folded(name) == family : providerFamily(name) == family;
  });
  return named != excludes;
}

}  // namespace crossdock::tools
