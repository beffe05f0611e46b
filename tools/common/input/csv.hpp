#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace crossdock::tools {

/// Reads a table with a header, as programs and spreadsheets save it. It finds the separator, and skips titles above
/// the header, repeats of the header, blank rows and lines that start with '#'. Every method throws kInvalidArgument.
class CsvReader {
 public:
  static constexpr std::size_t kMaxBytes = 64 << 20;
  static constexpr std::size_t kMaxColumns = 4096;
  static constexpr int kMaxTitleLines = 20;

  /// The header is the first line that `isHeader` accepts. `wanted` says in words what that is.
  CsvReader(const std::string& path, const std::function<bool(const CsvReader&)>& isHeader, std::string_view wanted);
  /// For a file that readTextFile() has already turned into `text`.
  CsvReader(std::string path, std::string text, const std::function<bool(const CsvReader&)>& isHeader,
            std::string_view wanted);

  /// The header's names, as they were written.
  [[nodiscard]] const std::vector<std::string>& header() const { return header_; }
  /// The header's names, folded.
  [[nodiscard]] const std::vector<std::string>& columns() const { return columns_; }
  [[nodiscard]] std::optional<std::size_t> find(std::string_view name) const;

  /// Moves to the next row, or returns false at the end.
  [[nodiscard]] bool next();
  [[nodiscard]] std::int64_t line() const { return line_; }
  /// The cells of the current row, up to the last that is not empty.
  [[nodiscard]] std::size_t width() const { return cells_.size(); }
  [[nodiscard]] std::string_view cell(std::size_t column) const;
  [[nodiscard]] std::int64_t integer(std::size_t column, std::int64_t least, std::int64_t most) const;
  [[nodiscard]] double real(std::size_t column, double least, double most) const;

  /// Throws `problem` with the file and the current line.
  [[noreturn]] void reject(std::string_view problem) const;

 private:
  [[nodiscard]] bool findHeader(std::string_view separators, const std::function<bool(const CsvReader&)>& isHeader);
  [[nodiscard]] bool readHeader(std::size_t start, char separator);
  [[nodiscard]] bool skipToRecord(bool skipComments);
  [[nodiscard]] std::string_view splitRecord();
  [[nodiscard]] bool readQuoted(std::string& cell);
  [[nodiscard]] bool repeatsHeader() const;
  [[nodiscard]] std::optional<double> number(std::size_t column) const;

  std::string path_;
  std::string text_;
  std::size_t position_ = 0;
  std::int64_t nextLine_ = 1;  ///< The line at `position_`.
  std::int64_t line_ = 1;      ///< The line at which the current record starts.
  char separator_ = ',';
  std::vector<std::string> header_;
  std::vector<std::string> columns_;
  std::vector<std::string> cells_;
};

}  // namespace crossdock::tools
