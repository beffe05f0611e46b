// JSON Lines, CSV, Megatron's text log and golden values, and NeMo-RL's metrics.

#include <fmt/core.h>

#include <algorithm>
#include <utility>

#include "common/document/document.hpp"
#include "common/input/csv.hpp"
#include "common/input/text_file.hpp"
#include "common/text.hpp"
#include "inspect/compare/log.hpp"

namespace crossdock::tools {
namespace {

constexpr auto kNowhere = std::string_view::npos;

/// The JSON record after a launcher's label, such as "[rank0]:", "[1,0]<stdout>:" or "0:"; or else the whole line.
std::string_view withoutLabel(std::string_view line) {
  const std::size_t brace = line.find_first_of("{}\"");
  if (brace == kNowhere || line[brace] != '{') return line;
  std::string_view label = trimmed(line.substr(0, brace));
  const bool colon = label.ends_with(':');
  if (colon) label.remove_suffix(1);
  const bool bracketed = label.starts_with('[') && (label.ends_with(']') || label.ends_with("]<stdout>"));
  return bracketed || (colon && parseInteger(label)) ? line.substr(brace) : line;
}

/// Walks over the lines that are not blank.
class Lines {
 public:
  explicit Lines(std::string_view text) : rest_(text) {}

  bool next() {
    for (line_ = {}; line_.empty() && !rest_.empty(); ++number_) {
      const std::size_t end = std::min(rest_.find('\n'), rest_.size() - 1) + 1;
      line_ = trimmed(rest_.substr(0, end));
      // Files that were joined keep their byte-order marks.
      if (line_.starts_with("\ufeff")) line_.remove_prefix(3);
      line_ = withoutLabel(line_);
      rest_.remove_prefix(end);
    }
    return !line_.empty();
  }
  [[nodiscard]] std::string_view line() const { return line_; }
  [[nodiscard]] int number() const { return number_; }

 private:
  std::string_view rest_;
  std::string_view line_;
  int number_ = 0;
};

/// Nested values get keys such as "train.loss" and "loads.3". A null counts as absent.
void flatten(const Node& node, const std::string& key, std::vector<Field>& record) {
  if (key.size() > KeyTable::kMaxKeyBytes)
    node.reject(fmt::format("a key is longer than {} bytes", KeyTable::kMaxKeyBytes));
  if (node.isScalar()) record.push_back({key, node.text()});
  std::size_t index = 0;
  for (const Node& child : node.children()) {
    flatten(child, (key.empty() ? "" : key + ".") + (node.isMap() ? child.key() : std::to_string(index++)), record);
  }
}

void addObject(Log& log, const Node& object) {
  if (!object.isMap()) object.reject("a record is not a JSON object; write one such as {\"step\": 1, \"loss\": 2.5}");
  std::vector<Field> record;
  flatten(object, "", record);
  log.add(std::move(record), object.place().line);
}

void readJsonLines(Log& log, std::string_view text) {
  Place place = Place::of(log.path());
  for (Lines lines(text); lines.next();) {
    if (lines.line().starts_with('#') || lines.line().starts_with("//") || lines.line() == "```") continue;
    if (place.line == 0 && !lines.line().starts_with('{')) {
      if (lines.line().find_first_of("{}") == kNowhere) continue;  // A title.
      log.reject(lines.number(), "this looks like a record that is cut off or has text in front; mend or remove it");
    }
    place.line = lines.number();
    if (lines.line().size() > kMaxJsonBytes) place.reject("the line is over the limit of 8 MiB");
    addObject(log, parseJson(lines.line(), place));
  }
}

bool isJsonLines(std::string_view text) {
  Lines lines(text);
  for (int titles = 0; titles <= CsvReader::kMaxTitleLines && lines.next(); ++titles) {
    if (lines.line().starts_with('{')) return true;
  }
  return false;
}

bool isJsonList(std::string_view text) {
  text = trimmed(text);
  return text.starts_with('[') && trimmed(text.substr(1)).starts_with('{');
}

/// Megatron's golden values, as in {"loss": {"values": {"1": 2.5}}}, or NeMo-RL's metrics, which lack the level of
/// "values". Nothing for any other text.
std::optional<Node> goldenValues(std::string_view text, const std::string& path) {
  Lines lines(text);
  while (lines.next() && lines.line().starts_with("//")) continue;
  const bool mayBeOne = lines.line() == "{" || lines.line().ends_with('}') || text.find("\"values\"") != kNowhere;
  if (!lines.line().starts_with('{') || !mayBeOne) return std::nullopt;
  // In JSON Lines the first line is a whole record, and more follow; or a launcher's label stands before it.
  if (trimmed(text).find_first_of("{/") != 0) return std::nullopt;
  if (lines.line().ends_with('}') && lines.next() && lines.line().find_first_of("\",}") != 0) return std::nullopt;
  Node root = parseJson(text, Place::of(path));
  const auto isAtStep = [](const Node& value) { return parseInteger(value.key()).has_value(); };
  const auto isSeries = [&](const Node& metric) {
    return metric.find("values") != nullptr || (metric.isMap() && std::ranges::all_of(metric.children(), isAtStep));
  };
  return std::ranges::all_of(root.children(), isSeries) ? std::optional(std::move(root)) : std::nullopt;
}

void readGoldenValues(Log& log, const Node& root) {
  for (const Node& metric : root.entries()) {
    const Node& values = metric.find("values") == nullptr ? metric : metric.require("values");
    const Node* start = metric.find("start_step");
    const Node* interval = metric.find("step_interval");
    // Older files have a list, and say which steps it holds.
    if (values.isList() && (start == nullptr || interval == nullptr)) values.rejectWanting("a map of steps to values");
    std::int64_t index = 0;
    for (const Node& value : values.isList() ? values.items() : values.entries()) {
      constexpr std::int64_t kMost = 1 << 30;
      const std::string step = values.isList()
                                   ? std::to_string(start->integer(0, kMost) + interval->integer(1, kMost) * index++)
                                   : value.key();
      if (!value.isNull()) log.add({{"step", step}, {metric.key(), value.scalar()}}, value.place().line);
    }
  }
}

/// Spreadsheets in much of the world write 2,5.
std::string withDecimalPoint(std::string_view cell) {
  std::string text(cell);
  std::ranges::replace(text, ',', '.');
  return notationOf(text) == Notation::kText ? std::string(cell) : text;
}

void readCsv(Log& log, std::string text) {
  const auto isHeader = [&](const CsvReader& table) {
    const std::vector<std::string>& names = table.columns();
    return names.size() > 1 && std::ranges::any_of(names, [&](const std::string& name) { return log.isStepKey(name); });
  };
  CsvReader table(log.path(), std::move(text), isHeader,
                  "a column such as step or iteration (and it is neither JSON Lines nor Megatron's log)");
  while (table.next()) {
    std::vector<Field> record;
    for (std::size_t column = 0; column < table.width(); ++column) {
      const std::string& name = table.header()[column];
      const std::string_view cell = table.cell(column);
      if (cell.empty()) continue;
      record.push_back({name.empty() ? fmt::format("column {}", column + 1) : name,
                        log.isStepKey(name) ? std::string(cell) : withDecimalPoint(cell)});
    }
    log.add(std::move(record), static_cast<int>(table.line()));
  }
}

struct MegatronLine {
  std::string_view step;
  std::string prefix;  ///< Of its keys.
  std::string_view fields;
};

/// Takes the digits with which `text` starts, after spaces.
std::string_view takeDigits(std::string_view& text) {
  text.remove_prefix(std::min(text.find_first_not_of(' '), text.size()));
  const std::string_view digits = text.substr(0, text.find_first_not_of("0123456789"));
  text.remove_prefix(digits.size());
  return digits;
}

/// "iteration 10/ 50 | lm loss: ..." or "validation loss at iteration 50 on test set | ...", after whatever a launcher
/// or a logger puts in front.
std::optional<MegatronLine> parseMegatronLine(std::string_view line) {
  constexpr std::string_view kIteration = "iteration ";
  const std::size_t start = line.find(kIteration);
  const std::size_t bar = line.find('|', start);
  if (bar == kNowhere || line.starts_with('{')) return std::nullopt;
  std::string_view head = line.substr(start + kIteration.size(), bar - start - kIteration.size());
  MegatronLine parsed{takeDigits(head), "", line.substr(bar + 1)};
  if (parsed.step.empty()) return std::nullopt;
  if (line.substr(0, start).ends_with("loss at ")) {
    head = trimmed(head);
    parsed.prefix = head.empty() ? "validation: " : fmt::format("validation {}: ", head);
    return parsed;
  }
  if (!head.starts_with('/')) return std::nullopt;
  head.remove_prefix(1);
  return takeDigits(head).empty() ? std::nullopt : std::optional(parsed);
}

bool isMegatronLog(std::string_view text) {
  for (Lines lines(text); lines.next();) {
    if (parseMegatronLine(lines.line())) return true;
  }
  return false;
}

void readMegatronLog(Log& log, std::string_view text) {
  for (Lines lines(text); lines.next();) {
    const std::optional<MegatronLine> line = parseMegatronLine(lines.line());
    if (!line) continue;
    if (line->prefix.size() > KeyTable::kMaxKeyBytes) log.reject(lines.number(), "the line's heading is too long");
    std::vector<Field> record{{"step", std::string(line->step)}};
    for (std::string_view rest = line->fields; !rest.empty();) {
      const std::size_t bar = rest.find('|');
      const std::string_view field = trimmed(rest.substr(0, bar));
      rest = bar == kNowhere ? "" : rest.substr(bar + 1);
      const std::size_t colon = field.rfind(':');
      const std::string_view value = colon == kNowhere ? "" : trimmed(field.substr(colon + 1));
      // After the last bar may come another rank's output, or a colour code.
      if (field.empty() || (bar == kNowhere && notationOf(value) == Notation::kText)) continue;
      if (value.empty() || record.size() > CsvReader::kMaxColumns) {
        log.reject(lines.number(), fmt::format("field {} is not \"name: value\", or there are too many; if ranks' "
                                               "output is mixed, use the last rank's own log",
                                               record.size()));
      }
      record.push_back({line->prefix + std::string(trimmed(field.substr(0, colon))), std::string(value)});
    }
    log.add(std::move(record), lines.number());
  }
}

}  // namespace

Log readLog(const std::string& path, KeyTable& keys, const std::optional<std::string>& stepKey) {
  std::string text = readTextFile(path, Log::kMaxBytes);
  const bool list = isJsonList(text);
  const std::optional<Node> golden = goldenValues(text, path);
  const LogFormat format = !list && !golden && isMegatronLog(text) ? LogFormat::kMegatron
                           : list || isJsonLines(text)             ? LogFormat::kJsonLines
                                                                   : LogFormat::kCsv;
  Log log(path, format, keys, stepKey);
  if (golden) {
    readGoldenValues(log, *golden);
  } else if (list) {
    const Node records = parseJson(text, Place::of(path));
    for (const Node& object : records.children()) addObject(log, object);
  } else if (format == LogFormat::kMegatron) {
    readMegatronLog(log, text);
  } else if (format == LogFormat::kJsonLines) {
    readJsonLines(log, text);
  } else {
    readCsv(log, std::move(text));
  }
  return log;
}

}  // namespace crossdock::tools
