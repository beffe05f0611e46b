#include "common/input/settings.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <cstdlib>
#include <map>
#include <set>
#include <sstream>

#include "common/text.hpp"
#include "crossdock/environment.hpp"
#include "crossdock/error.hpp"

namespace crossdock::tools {
namespace {

std::string encode(const Settings& settings) {
  std::string bytes;
  for (const Setting& setting : settings.values) {
    if (setting.shared) bytes.append(setting.name + '\0').append(setting.value + '\0').append(setting.origin + '\0');
  }
  return bytes;
}

std::vector<Setting> decode(const std::string& bytes) {
  std::vector<Setting> values;
  std::istringstream in(bytes);
  for (Setting next; getline(getline(getline(in, next.name, '\0'), next.value, '\0'), next.origin, '\0');) {
    values.push_back(next);
  }
  return values;
}

void requireSameValue(const std::string& name, const std::vector<std::vector<Setting>>& ofRank) {
  std::vector<Setting> found;
  std::map<std::string, int> votes;
  for (const auto& values : ofRank) {
    const auto match = std::find_if(values.begin(), values.end(), [&](const Setting& s) { return s.name == name; });
    found.push_back(match == values.end() ? Setting{name, "none", "default"} : *match);
    ++votes[found.back().value];
  }
  if (votes.size() == 1) return;

  const auto usual = std::max_element(
      found.begin(), found.end(), [&](const Setting& a, const Setting& b) { return votes[a.value] < votes[b.value]; });
  std::vector<int> odd;
  for (std::size_t rank = 0; rank < found.size(); ++rank) {
    if (found[rank].value != usual->value) odd.push_back(static_cast<int>(rank));
  }
  const Setting& other = found[odd.front()];
  throw Error(
      ErrorCode::kMismatch,
      fmt::format("the ranks disagree about {}: rank {} has {} ({}), but rank {} has {} ({}); give every rank "
                  "the same flags, variables and files",
                  name, odd.front(), other.value, other.origin, usual - found.begin(), usual->value, usual->origin),
      odd);
}

}  // namespace

std::int64_t Given::integer(std::int64_t least, std::int64_t most) const {
  const auto number = parseInteger(text);
  if (!number || *number < least || *number > most) {
    rejectInput(fmt::format("{} is {}; give a whole number from {} to {}", origin, inQuotes(text), least, most));
  }
  return *number;
}

double Given::seconds() const {
  std::string_view digits = trimmed(text);
  if (digits.ends_with('s')) digits.remove_suffix(1);
  const auto number = parseReal(digits);
  if (!number || *number <= 0 || *number > kMaxTimeoutSeconds) {
    rejectInput(fmt::format("{} is {}; give a number of seconds above 0 and at most {}", origin, inQuotes(text),
                            kMaxTimeoutSeconds));
  }
  return *number;
}

std::string Given::choice(const std::vector<std::string_view>& names) const {
  for (const std::string_view name : names) {
    if (folded(name) == folded(text)) return std::string(name);
  }
  const std::vector<std::string> all(names.begin(), names.end());
  rejectInput(fmt::format("{} is {}; give one of {}", origin, inQuotes(text), joined(all, ", ")));
}

std::optional<Given> fromFlag(std::string_view name, const Flag& flag) {
  if (!flag) return std::nullopt;
  return Given{*flag, std::string(name)};
}

std::optional<Given> fromVariable(const std::string& name) {
  const char* value = std::getenv(name.c_str());
  if (value == nullptr || trimmed(value).empty()) return std::nullopt;
  return Given{std::string(trimmed(value)), name};
}

Given flagOrDefault(std::string_view name, const Flag& flag, std::string_view fallback) {
  return fromFlag(name, flag).value_or(Given{std::string(fallback), "default"});
}

std::int64_t Settings::addInteger(const std::string& name, const Given& given, std::int64_t least, std::int64_t most) {
  const std::int64_t number = given.integer(least, most);
  values.push_back({name, std::to_string(number), given.origin});
  return number;
}

std::string Settings::addChoice(const std::string& name, const Given& given,
                                const std::vector<std::string_view>& names) {
  values.push_back({name, given.choice(names), given.origin});
  return values.back().value;
}

std::optional<Given> Settings::firstOf(std::initializer_list<std::optional<Given>> candidates) {
  std::optional<Given> winner;
  for (const auto& candidate : candidates) {
    if (!winner) {
      winner = candidate;
    } else if (candidate && candidate->text != winner->text) {
      notes.push_back(
          fmt::format("{} overrides {}, which gives {}", winner->origin, candidate->origin, inQuotes(candidate->text)));
    }
  }
  return winner;
}

std::string Settings::describe() const {
  std::vector<std::vector<std::string>> rows;
  rows.reserve(values.size());
  for (const Setting& setting : values) rows.push_back({setting.name, setting.value, '(' + setting.origin + ')'});
  std::string text = formatTable(rows);
  for (const std::string& note : notes) text += fmt::format("  note: {}\n", note);
  return text;
}

void requireSameSettings(const Group& group, const Settings& settings) {
  std::vector<std::vector<Setting>> ofRank;
  for (const std::string& bytes : allGatherStrings(group, encode(settings))) ofRank.push_back(decode(bytes));
  std::set<std::string> compared;
  for (const auto& values : ofRank) {
    for (const Setting& setting : values) {
      if (compared.insert(setting.name).second) requireSameValue(setting.name, ofRank);
    }
  }
}

}  // namespace crossdock::tools
