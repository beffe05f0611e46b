#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <cctype>
#include <utility>

#include "common/document/document.hpp"
#include "common/input/environment.hpp"
#include "common/text.hpp"
#include "recipes/shell/shell.hpp"

namespace crossdock::tools {
namespace {

constexpr std::size_t kMostFields = 1 << 16;

/// Bash or the login sets these, so they are not presumed to be empty.
bool isSetByShell(std::string_view name) {
  constexpr std::array kNames{"HOME", "HOSTNAME", "OPTARG", "PATH", "PWD", "RANDOM", "REPLY", "USER"};
  return name.starts_with("BASH_") || std::ranges::find(kNames, name) != kNames.end();
}

}  // namespace

/// The words that one word becomes.
struct Shell::Fields {
  Expansion how;
  std::string separators;
  Words words{};
  bool isOpen = false;  ///< The last word may still grow.
  bool hasList = false;

  void add(std::string_view text, bool isQuoted) {
    if (!std::exchange(isOpen, true)) words.emplace_back();
    for (const char c : text) {
      if (how == Expansion::kPattern && isQuoted && std::string_view("*?[\\").find(c) != std::string_view::npos) {
        words.back() += '\\';
      }
      words.back() += c;
    }
  }

  void addValue(std::string_view text, bool isQuoted) {
    if (isQuoted || how != Expansion::kFields) return add(text, isQuoted);
    bool inMark = false;
    for (const char& c : text) {
      inMark = c == kMarkStart || (inMark && c != kMarkEnd);
      if (!inMark && separators.find(c) != std::string::npos) {
        // Unlike blanks, two other separators have an empty word between them.
        if (c > ' ' && (&c == text.data() || *(&c - 1) > ' ')) add("", false);
        isOpen = false;
      } else {
        add({&c, 1}, false);
      }
    }
  }

  void addList(const Words& items, bool isQuoted, bool isJoined) {
    if (how != Expansion::kFields || (isQuoted && isJoined)) {
      return add(joined(items, isJoined ? separators.substr(0, 1) : " "), isQuoted);
    }
    hasList = true;
    for (const std::string& item : items) {
      if (&item != items.data()) isOpen = false;
      addValue(item, isQuoted);
    }
  }
};

Shell::Words Shell::expand(const Node& word, Expansion how, Quoting quoting) {
  here_ = word.place();
  const auto set = state_.variables.find("IFS");
  const bool isSet = set != state_.variables.end() && set->second.items.size() == 1 && isKnown(set->second.items[0]);
  Fields fields{how, isSet ? set->second.items[0] : " \t\n"};
  if (std::ssize(fields.separators) > kMaxDocumentDepth) here_.reject("IFS is too long");
  expandInto(fields, word.text(), quoting);
  charge(fields.words.size());
  here_ = word.place();
  return std::move(fields.words);
}

std::string Shell::expandString(std::string_view text, Expansion how) {
  return joined(expand({Node::Kind::kString, std::string(text), here_}, how), "");
}

void Shell::expandInto(Fields& fields, std::string_view text, Quoting quoting) {
  charge(1 + text.size() / 2);
  bool inQuotes = false;
  while (!text.empty()) {
    const bool isQuoted = inQuotes || quoting == Quoting::kDouble || quoting == Quoting::kDocument;
    const Quoting inner = isQuoted ? Quoting::kDouble : Quoting::kOperand;
    const char next = text.size() > 1 ? text[1] : '\n';
    const auto isAmong = [&](std::string_view marks) { return marks.find(next) != std::string_view::npos; };
    std::size_t length = 1;
    if (text[0] == '\\') {
      const std::size_t end = std::min(text.find_first_not_of(" \t\r", 1), text.size() - 1);
      const bool continues = next == '\n' || (!isQuoted && text[end] == '\n');
      const bool escapes = !isQuoted || isAmong(quoting == Quoting::kDocument ? "$`\\" : "$`\\\"");
      length = continues ? end + 1 : 2;
      if (!continues) fields.add(escapes ? text.substr(1, 1) : text.substr(0, 2), true);
    } else if (text[0] == '"' && quoting != Quoting::kDocument) {
      // Quotes make a word even of nothing, unless they hold an empty list.
      if (inQuotes && !fields.hasList) fields.add("", true);
      inQuotes = !inQuotes;
      fields.hasList = false;
    } else if (!isQuoted && (text[0] == '\'' || text.starts_with("$'"))) {
      length = lengthOfExpansion(text, here_, false);
      const std::size_t open = text.find('\'') + 1;
      std::string inside;
      for (std::size_t at = open; at + 1 < length; ++at) {
        const bool escapes = open > 1 && text[at] == '\\' && (text[at + 1] == 'n' || text[at + 1] == 't');
        inside += !escapes ? text[at] : text[++at] == 'n' ? '\n' : '\t';
      }
      fields.add(open > 1 && inside.find('\\') != std::string::npos ? unknown("$'") : inside, true);
    } else if (quoting == Quoting::kNone && !inQuotes && text.starts_with("<(")) {
      length = lengthOfExpansion(text, here_, false);
      fields.add(unknown(text.substr(0, length)), true);
    } else if (text[0] == '`' || (text[0] == '$' && isAmong("({"))) {
      length = lengthOfExpansion(text, here_, isQuoted);
      const std::string_view whole = text.substr(0, length);
      const std::string_view inside = text[0] == '`' ? whole.substr(1, length - 2) : whole.substr(2, length - 3);
      if (whole.starts_with("${")) {
        expandParameter(fields, inside, whole, inner);
      } else {
        fields.addValue(whole.starts_with("$((") ? calculate(expandString(inside)) : outputOf(inside, whole), isQuoted);
      }
    } else if (text.starts_with("$[")) {
      length = std::min(text.find(']'), text.size() - 1) + 1;
      fields.addValue(calculate(expandString(text.substr(2, length - 3))), isQuoted);
    } else if (text[0] == '$' && (isAmong("@*#?$!-0123456789") || lengthOfName(text.substr(1, 1)) > 0)) {
      length = 1 + (isAmong("@*#?$!-0123456789") ? 1 : lengthOfName(text.substr(1)));
      expandParameter(fields, text.substr(1, length - 1), text.substr(0, length), inner);
    } else if (quoting == Quoting::kOperand) {
      fields.addValue(text.substr(0, 1), isQuoted);
    } else {
      fields.add(text.substr(0, 1), isQuoted);
    }
    text.remove_prefix(std::min(length, text.size()));
    if (fields.words.size() > kMostFields) here_.reject(fmt::format("this expands to more than {} words", kMostFields));
  }
}

void Shell::expandParameter(Fields& fields, std::string_view inside, std::string_view whole, Quoting quoting) {
  const bool isQuoted = quoting == Quoting::kDouble;
  const bool counts = inside.size() > 1 && inside[0] == '#';
  const bool isIndirect = inside.size() > 1 && inside[0] == '!';
  if (counts || isIndirect) inside.remove_prefix(1);
  std::string name(inside.substr(0, std::max<std::size_t>(lengthOfName(inside), 1)));
  inside.remove_prefix(name.size());
  std::string_view subscript;
  if (inside.starts_with('[') && inside.find(']') != std::string_view::npos) {
    subscript = inside.substr(1, inside.find(']') - 1);
    inside.remove_prefix(subscript.size() + 2);
  }
  if (isIndirect) {
    name = joined(valueOf(name, subscript, whole), " ");
    if (!subscript.empty() || !isVariableName(name)) return fields.addValue(unknown(whole, name), isQuoted);
  }
  if (name == "@" || name == "*" || name == "#") subscript = name == "*" ? "*" : "@";
  const bool isList = subscript == "@" || subscript == "*";
  Words items = valueOf(isList && !isVariableName(name) ? "@" : name, subscript, whole);
  const std::string text = joined(items, " ");
  charge(items.size(), text.size());
  if (counts || name == "#") {
    presumptions_ += name == "#" ? 1 : 0;
    const bool isExact = isList ? isOneWord(text) : isKnown(text);
    return fields.addValue(isExact ? std::to_string(isList ? items.size() : text.size()) : unknown(whole, text),
                           isQuoted);
  }

  const std::size_t colon = inside.starts_with(':') ? 1 : 0;
  const char how = inside.size() > colon ? inside[colon] : '?';
  if (how == '-' || how == '=' || how == '+') {
    const bool isAbsent = items.empty() || isOnly(Doubt::Kind::kOutside, text) || (colon > 0 && text.empty());
    // A command is taken to print something, but a branch may leave nothing.
    const bool isDoubtful = dependsOnBranch(text) && std::ranges::all_of(splitList(text, ' '), dependsOnBranch);
    const std::string_view operand = inside.substr(colon + 1);
    if (isDoubtful || (how == '+' && !isAbsent && text.starts_with(kMarkStart))) {
      Doubt doubt = doubtOf(text).value_or(Doubt{});
      doubt.kind = Doubt::Kind::kBranch;
      items = {(how == '+' ? "" : text + ' ') + doubted(expandString(operand), doubt.mark())};
    } else if (isAbsent == (how == '+')) {
      if (isAbsent) items.clear();
    } else if (how == '=') {
      store(name, items = {expandString(operand)});
    } else {
      return expandInto(fields, operand, quoting);
    }
  } else if (how != '?') {
    if (name == "@" || name == "*") items.insert(items.begin(), colon, "$0");
    items = edited(std::move(items), isList, inside, whole);
  }
  if (isList) return fields.addList(items, isQuoted, subscript == "*");
  fields.addValue(joined(items, " "), isQuoted);
}

Shell::Words Shell::valueOf(const std::string& name, std::string_view subscript, std::string_view whole) {
  const std::int64_t position = parseInteger(name).value_or(0);
  const std::string outside =
      Doubt{Doubt::Kind::kOutside, std::string(whole), '$' + name + ", which the script does not set"}.mark();
  const bool isList = subscript == "@" || subscript == "*";
  std::string index = std::to_string(std::max<std::int64_t>(position - 1, 0));
  if (!isList && !subscript.empty()) index = calculate(expandString(subscript));
  const auto found = state_.variables.find(position > 0 ? "@" : resolved(name));
  // No list is inherited.
  if (found == state_.variables.end() && isList && !script_.hasUnreadCode) return {};
  if (found == state_.variables.end()) {
    return {(isVariableName(name) && !isSetByShell(name)) || name == "0" ? outside : unknown(whole)};
  }
  const Words& items = found->second.items;
  if (isList) return items;

  const std::int64_t at = parseInteger(index).value_or(-1);
  // After an item that may be absent or stand for several, the places of the others are not known.
  const std::string earlier =
      joined(std::span(items).first(static_cast<std::size_t>(std::clamp<std::int64_t>(at, 0, std::ssize(items)))), "");
  charge(items.size() / 8 + earlier.size() / 64);
  if (at < 0 || (position > 0 ? dependsOnBranch(earlier) : !isOneWord(earlier)))
    return {unknown(whole, index + earlier)};
  if (at >= std::ssize(items)) return position > 0 ? Words{outside} : Words{};
  const std::string& item = items[static_cast<std::size_t>(at)];
  return {items.size() > 1 && dependsOnBranch(item) ? unknown(whole, item) : item};
}

Shell::Words Shell::edited(Words items, bool isList, std::string_view edit, std::string_view whole) {
  const std::string all = joined(items, " ");
  if (isOnly(Doubt::Kind::kOutside, all)) return items;
  const char how = edit[0];
  const bool isDoubled = how != ':' && edit.size() > 1 && edit[1] == how;
  const std::string_view operand = edit.substr(isDoubled ? 2 : 1);
  if (how == ':' && (isList ? !dependsOnBranch(all) : isKnown(all))) {
    const std::size_t colon = operand.find(':');
    const auto number = [&](std::string_view text) {
      return text.empty() ? 0 : parseInteger(calculate(expandString(text))).value_or(-1);
    };
    const std::int64_t size = isList ? std::ssize(items) : std::ssize(all);
    const std::int64_t from = std::min(number(operand.substr(0, colon)), size);
    const std::int64_t count =
        std::min(colon == std::string_view::npos ? size : number(operand.substr(colon + 1)), size - from);
    if (from < 0 || count < 0) return {unknown(whole)};
    if (isList) return {items.begin() + from, items.begin() + from + count};
    return {std::string(all.begin() + from, all.begin() + from + count)};
  }
  if (!isKnown(all)) return {unknown(whole, all)};

  std::size_t slash = how == '/' ? 0 : operand.size();
  while (slash < operand.size() && operand[slash] != '/')
    slash += lengthOfExpansion(operand.substr(slash), here_, false);
  const std::string pattern = expandString(operand.substr(0, slash), Expansion::kPattern);
  const std::string replacement = slash == operand.size() ? "" : expandString(operand.substr(slash + 1));
  for (std::string& item : items) {
    if (how == '#' || how == '%') {
      for (std::size_t step = 0; step <= item.size(); ++step) {
        const std::size_t length = isDoubled ? item.size() - step : step;
        const std::size_t from = how == '#' ? 0 : item.size() - length;
        const Maybe fits = matches(item.substr(from, length), pattern);
        if (!fits) return {unknown(whole, pattern)};
        if (!*fits) continue;
        item.erase(from, length);
        break;
      }
    } else if ((how == ',' || how == '^') && isDoubled && pattern.empty()) {
      for (char& c : item) c = static_cast<char>((how == ',' ? ::tolower : ::toupper)(static_cast<unsigned char>(c)));
    } else if (how == '/' && !pattern.empty() && pattern.find_first_of("*?[\\#%\1") == std::string::npos) {
      for (std::size_t at = item.find(pattern); at != std::string::npos;) {
        charge(1 + item.size() / 256, replacement.size());
        item.replace(at, pattern.size(), replacement);
        at = isDoubled ? item.find(pattern, at + replacement.size()) : std::string::npos;
      }
    } else {
      return {unknown(whole, pattern)};
    }
  }
  return items;
}

std::string Shell::outputOf(std::string_view text, std::string_view whole) {
  const Place place = here_;
  const std::string outer = std::exchange(substitution_, whole);
  Saved saved;
  save(saved, ">");
  store(">", {""});
  // `$(<file)` has no command.
  if (trimmed(text).starts_with('<')) print(unknown(whole));
  subshell([&] { runText(text, place); });
  std::string output = joined(state_.variables[">"].items, "");
  restore(saved);
  substitution_ = outer;
  here_ = place;
  return output.erase(output.find_last_not_of('\n') + 1);
}

std::string Shell::unknown(std::string_view text, std::string_view basis) const {
  const std::optional<Doubt> doubt = doubtOf(basis);
  return Doubt{Doubt::Kind::kOutput, std::string(text), doubt ? doubt->cause : "the command on " + lineOf(here_)}
      .mark();
}

std::string Shell::lineOf(const Place& place) const {
  const std::string line = fmt::format("line {}", place.line);
  return place.source == start_.source ? line : fmt::format("{} of {}", line, *place.source);
}

void Shell::charge(std::size_t steps, std::size_t bytes) {
  constexpr std::size_t kMostSteps = 4'000'000;
  steps_ += steps;
  bytes_ += bytes;
  if (bytes_ > kMaxExpandedBytes) here_.reject("variables expand to more than " + formatBytes(kMaxExpandedBytes));
  if (steps_ > kMostSteps) here_.reject("this script takes too long to follow; give its launch line alone");
}

}  // namespace crossdock::tools
