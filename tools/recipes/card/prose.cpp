#include "recipes/card/card.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <cctype>
#include <map>
#include <optional>

#include "common/text.hpp"
#include "recipes/layout/resolve.hpp"

namespace crossdock::tools {
namespace {

using enum LayoutField;

/// Stands for DP, which has to be recognised in a chain of names but is not kept.
constexpr LayoutField kIgnored = kNodes;

constexpr std::array<std::pair<std::string_view, LayoutField>, 13> kNames{{
    {"TP", kTp},
    {"PP", kPp},
    {"VPP", kVp},
    {"VP", kVp},
    {"CP", kCp},
    {"EP", kEp},
    {"ETP", kEtp},
    {"DP", kIgnored},
    {"GBS", kGbs},
    {"MBS", kMbs},
    {"sequence length", kSequenceLength},
    {"Sequence length", kSequenceLength},
    {"seq_length", kSequenceLength},
}};

bool isDigit(char c) { return std::isdigit(static_cast<unsigned char>(c)) != 0; }
bool isWordPart(char c) { return c == '_' || std::isalnum(static_cast<unsigned char>(c)) != 0; }

/// Each method moves past what it finds, and otherwise stays where it is.
struct Cursor {
  std::string_view rest;

  [[nodiscard]] char peek(std::size_t ahead = 0) const { return ahead < rest.size() ? rest[ahead] : '\0'; }

  bool skip(std::string_view text) {
    const bool found = rest.starts_with(text);
    if (found) rest.remove_prefix(text.size());
    return found;
  }

  void skipAny(std::string_view marks) { rest.remove_prefix(std::min(rest.find_first_not_of(marks), rest.size())); }

  std::string_view word() {
    const std::string_view found =
        rest.substr(0, std::find_if_not(rest.begin(), rest.end(), isWordPart) - rest.begin());
    rest.remove_prefix(found.size());
    return found;
  }

  std::optional<LayoutField> name() {
    for (const auto& [text, field] : kNames) {
      if (std::isalpha(static_cast<unsigned char>(peek(text.size()))) == 0 && skip(text)) return field;
    }
    return std::nullopt;
  }

  /// A whole number above 0, perhaps with commas between thousands. "1.5" is none.
  std::optional<std::int64_t> number() {
    std::string digits;
    std::size_t at = 0;
    const auto groupFollows = [&] {
      return isDigit(peek(at + 1)) && isDigit(peek(at + 2)) && isDigit(peek(at + 3)) && !isDigit(peek(at + 4));
    };
    for (; isDigit(peek(at)) || (at > 0 && peek(at) == ',' && groupFollows()); ++at) {
      if (peek(at) != ',') digits += peek(at);
    }
    const auto value = parseInteger(digits);
    if (value.value_or(0) == 0 || (peek(at) == '.' && isDigit(peek(at + 1)))) return std::nullopt;
    rest.remove_prefix(at);
    return value;
  }
};

class ProseReader {
 public:
  explicit ProseReader(const Node& prose) : origin_(prose.place().describe()) {
    std::string text;
    for (const char c : prose.scalar()) {
      const bool blank = std::isspace(static_cast<unsigned char>(c)) != 0;
      // A chain may be broken over lines after a slash.
      if (!blank || !(text.ends_with(' ') || text.ends_with('/'))) text += blank ? ' ' : c;
    }
    for (std::size_t at = 0; at < text.size(); ++at) {
      const std::string_view before = std::string_view(text).substr(0, at);
      if (!isWordPart(text[at]) || (at > 0 && isWordPart(before.back()))) continue;
      const Cursor here{std::string_view(text).substr(at)};
      at += readSizes(here, before.ends_with('/'));
      readWords(here, before);
      // Not from the middle of "1,024" or "2.5".
      if (!before.ends_with(',') && !before.ends_with('.')) readGpus(here);
    }
  }

  void fill(ParallelLayout& layout, std::vector<std::string>& notes) const {
    for (const auto& [field, mentions] : mentions_) {
      if (layout[field] || field == kIgnored) continue;
      const std::vector<FieldValue>& best = mentions.chained.empty() ? mentions.alone : mentions.chained;
      const auto other = std::ranges::find_if(best, [&](const FieldValue& v) { return v.text != best[0].text; });
      if (other == best.end()) {
        layout[field] = best.front();
      } else {
        notes.push_back(fmt::format("{}: the card gives {} both as {} and as {}, so it counts as unknown", origin_,
                                    infoOf(field).label, best.front().text, other->text));
      }
    }
  }

 private:
  struct Mentions {
    std::vector<FieldValue> chained;
    std::vector<FieldValue> alone;
  };

  /// "EP64", "EP = 64" or "GBS/MBS 2048/1". Returns the length of the names, whose tail must not be read again.
  std::size_t readSizes(Cursor cursor, bool afterSlash) {
    const std::size_t start = cursor.rest.size();
    std::vector<LayoutField> names;
    for (auto name = cursor.name(); name; name = cursor.skip("/") ? cursor.name() : std::nullopt)
      names.push_back(*name);
    const std::size_t length = names.empty() ? 0 : start - cursor.rest.size() - 1;
    cursor.skipAny(" =:");
    std::vector<std::int64_t> numbers;
    while (numbers.size() < names.size() && (numbers.empty() || cursor.skip("/"))) {
      const auto number = cursor.number();
      if (!number) return length;
      numbers.push_back(*number);
    }
    if (names.size() == 1 && names[0] == kSequenceLength && numbers[0] <= kMaxParallelSize && cursor.skip("K")) {
      numbers[0] *= 1024;
    }
    if (numbers.size() != names.size() || isWordPart(cursor.peek())) return length;
    for (std::size_t at = 0; at < names.size(); ++at) {
      Mentions& mentions = mentions_[names[at]];
      const bool chained = afterSlash || names.size() > 1 || cursor.peek() == '/';
      (chained ? mentions.chained : mentions.alone).push_back(FieldValue::count(numbers[at], origin_));
    }
    return length;
  }

  void readWords(Cursor cursor, std::string_view before) {
    const std::string_view word = cursor.word();
    cursor.skipAny(" =:-");
    if (word == "SP") {
      const std::string_view state = cursor.word();
      if (state == "on" || state == "off")
        mentions_[kSequenceParallel].alone.push_back(FieldValue::onOff(state == "on", origin_));
    }
    if (word != "HybridEP" && word != "DeepEP") return;
    for (const char* denial : {"no ", "No ", "not ", "without ", "Without ", "instead of ", "rather than "}) {
      if (before.ends_with(denial)) return;
    }
    for (const char* denial : {"off", "disabled", "is disabled", "is off", "is not"}) {
      if (cursor.skip(denial) && !isWordPart(cursor.peek())) return;
    }
    mentions_[kDispatcher].alone.push_back({0, "flex " + folded(word), origin_});
  }

  /// "16x H100" or "128 GB300s", but not the "4 GPUs" of a node.
  void readGpus(Cursor cursor) {
    const auto count = cursor.number();
    if (!count) return;
    cursor.skip("x");
    if (!cursor.skip(" ")) return;
    std::string_view name = cursor.word();
    if (name.ends_with('s')) name.remove_suffix(1);
    if (isHardwareName(name) && !cursor.skip(" node"))
      mentions_[kWorld].alone.push_back(FieldValue::count(*count, origin_));
  }

  std::string origin_;
  std::map<LayoutField, Mentions> mentions_;
};

}  // namespace

void addFromProse(ParallelLayout& layout, const Node& prose, std::vector<std::string>& notes) {
  ProseReader(prose).fill(layout, notes);
}

}  // namespace crossdock::tools
