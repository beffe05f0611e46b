#include "common/input/csv.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <utility>

#include "common/input/text_file.hpp"
#include "common/text.hpp"

namespace crossdock::tools {
namespace {

constexpr std::string_view kSeparators = ",;\t|";

/// A cell that still holds a separator names nothing: folding would glue several columns into one.
std::string columnName(std::string_view cell) {
  return cell.find_first_of(kSeparators) == std::string_view::npos ? folded(cell) : "";
}

/// Whether the point or comma in "204.000" could as well separate thousands.
bool mayGroupThousands(std::string_view text) {
  const std::size_t mark = text.find_first_of(".,");
  return mark != std::string_view::npos && text.size() - mark == 4 && text.find_first_of("eE") == std::string::npos &&
         parseInteger(text.substr(0, mark)).value_or(0) > 0;
}

}  // namespace

CsvReader::CsvReader(const std::string& path, const std::function<bool(const CsvReader&)>& isHeader,
                     std::string_view wanted)
    : CsvReader(path, readTextFile(path, kMaxBytes), isHeader, wanted) {}

CsvReader::CsvReader(std::string path, std::string text, const std::function<bool(const CsvReader&)>& isHeader,
                     std::string_view wanted)
    : path_(std::move(path)), text_(std::move(text) + '\n') {
  // Spaces come last, or a title such as "expert count by layer" would pass for the header.
  if (findHeader(kSeparators, isHeader) || findHeader(" ", isHeader)) return;
  rejectInput(fmt::format("{} has no header with {} in its first {} lines, and at most {} columns; add one", path_,
                          wanted, kMaxTitleLines + 1, kMaxColumns));
}

std::optional<std::size_t> CsvReader::find(std::string_view name) const {
  const std::string wanted = folded(name);
  const auto match = std::find(columns_.begin(), columns_.end(), wanted);
  if (match == columns_.end()) return std::nullopt;
  if (std::count(match, columns_.end(), wanted) > 1) reject(fmt::format("two columns are called {}; keep one", name));
  return match - columns_.begin();
}

bool CsvReader::next() {
  while (skipToRecord(true)) {
    if (const std::string_view problem = splitRecord(); !problem.empty()) reject(problem);
    while (!cells_.empty() && cells_.back().empty()) cells_.pop_back();
    if (cells_.empty() || repeatsHeader()) continue;
    if (cells_.size() > columns_.size()) {
      reject(fmt::format("there are {} values under a header of {}; check for a stray separator or a decimal comma",
                         cells_.size(), columns_.size()));
    }
    return true;
  }
  return false;
}

std::int64_t CsvReader::integer(std::size_t column, std::int64_t least, std::int64_t most) const {
  // Data frames write whole numbers as "13.0".
  const auto value = mayGroupThousands(cell(column)) ? std::nullopt : number(column);
  if (!value || *value != std::floor(*value) || *value < static_cast<double>(least) ||
      *value > static_cast<double>(most)) {
    reject(fmt::format("{} is {}; give a whole number from {} to {}, in plain digits", inQuotes(header_[column]),
                       cell(column).empty() ? "missing" : inQuotes(cell(column)), least, most));
  }
  return static_cast<std::int64_t>(*value);
}

double CsvReader::real(std::size_t column, double least, double most) const {
  const auto value = number(column);
  if (!value || *value < least || *value > most) {
    reject(fmt::format("{} is {}; give a number from {} to {}, such as 0.25", inQuotes(header_[column]),
                       cell(column).empty() ? "missing" : inQuotes(cell(column)), least, most));
  }
  return *value;
}

void CsvReader::reject(std::string_view problem) const {
  rejectInput(fmt::format("{}, line {}: {}", path_, line_, problem));
}

bool CsvReader::findHeader(std::string_view separators, const std::function<bool(const CsvReader&)>& isHeader) {
  position_ = 0;
  nextLine_ = 1;
  // NumPy writes its header as a comment, so comments are tried too.
  for (int titles = 0; titles <= kMaxTitleLines && skipToRecord(false); ++titles) {
    const std::size_t start = position_ + (text_.compare(position_, 2, "# ") == 0 ? 2 : 0);
    // Of the separators that yield a header, the right one yields the most columns.
    std::size_t widest = 0;
    char best = 0;
    for (const char separator : separators) {
      if (readHeader(start, separator) && isHeader(*this) && columns_.size() > widest) {
        widest = columns_.size();
        best = separator;
      }
    }
    if (best != 0) return readHeader(start, best);
    position_ = text_.find('\n', start) + 1;
    nextLine_ = line_ + 1;
  }
  return false;
}

bool CsvReader::readHeader(std::size_t start, char separator) {
  separator_ = separator;
  position_ = start;
  nextLine_ = line_;
  if (!splitRecord().empty()) return false;
  header_ = cells_;
  columns_.resize(cells_.size());
  std::transform(cells_.begin(), cells_.end(), columns_.begin(), columnName);
  return true;
}

bool CsvReader::skipToRecord(bool skipComments) {
  for (; position_ < text_.size(); ++nextLine_) {
    const std::size_t end = text_.find('\n', position_);
    const std::string_view content = trimmed(std::string_view(text_).substr(position_, end - position_));
    line_ = nextLine_;
    if (!content.empty() && !(skipComments && content.starts_with('#'))) return true;
    position_ = end + 1;
  }
  return false;
}

/// Fills `cells_` from the record at `position_` and moves past it. Returns what is wrong with it, if anything.
std::string_view CsvReader::splitRecord() {
  const char ends[] = {separator_, '\n', '\0'};
  cells_.clear();
  do {
    if (cells_.size() == kMaxColumns) return "there are more than 4096 columns; remove those that are not needed";
    position_ = text_.find_first_not_of(' ', position_);
    std::string& value = cells_.emplace_back();
    if (text_[position_] == '"' && !readQuoted(value)) return "a quote is never closed; close or remove it";
    const std::size_t end = text_.find_first_of(ends, position_);
    value = std::string(trimmed(value.append(text_, position_, end - position_)));
    position_ = end;
  } while (text_[position_++] == separator_);
  ++nextLine_;
  return {};
}

bool CsvReader::readQuoted(std::string& cell) {
  while (true) {
    const std::size_t close = text_.find('"', ++position_);
    if (close == std::string::npos) return false;
    cell.append(text_, position_, close - position_);
    position_ = close + 1;
    if (text_[position_] != '"') break;
    cell += '"';
  }
  nextLine_ += std::count(cell.begin(), cell.end(), '\n');
  return true;
}

bool CsvReader::repeatsHeader() const {
  for (std::size_t column = 0; column < columns_.size(); ++column) {
    if (columnName(cell(column)) != columns_[column]) return false;
  }
  return true;
}

std::string_view CsvReader::cell(std::size_t column) const {
  return column < cells_.size() ? std::string_view(cells_[column]) : std::string_view();
}

std::optional<double> CsvReader::number(std::size_t column) const {
  std::string text(cell(column));
  std::replace(text.begin(), text.end(), ',', '.');
  return parseReal(text);
}

}  // namespace crossdock::tools
