#pragma once

// A run's logged values by step, whatever format they came in.

#include <compare>
#include <cstddef>
#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "inspect/compare/keys.hpp"

namespace crossdock::tools {

enum class LogFormat : std::uint8_t { kJsonLines, kCsv, kMegatron };

struct Step {
  bool counted = false;  ///< The record names no step, and `number` counts such records from 1.
  double number = 0;
  std::int64_t rank = -1;  ///< Where records name one, since ranks write in any order.

  // NOLINTNEXTLINE(modernize-use-nullptr): the zero is in what the compiler generates
  friend auto operator<=>(const Step&, const Step&) = default;
  /// "step 3", "step 3, rank 1" or "record 2 without a step".
  [[nodiscard]] std::string describe() const;
};

struct LoggedValue {
  std::uint32_t key;
  int line;
  std::string text;
};

struct Field {
  std::string key;
  std::string text;
};

class Log {
 public:
  static constexpr std::size_t kMaxBytes = 256 << 20;
  static constexpr std::size_t kMaxValues = 8'000'000;

  /// `stepKey` is tried before the usual names, such as "step" and "iteration".
  Log(std::string path, LogFormat format, KeyTable& keys, const std::optional<std::string>& stepKey);

  /// Files a record under its step. Throws kInvalidArgument for a step that is no number, and past the limits.
  void add(std::vector<Field> record, int line);
  [[nodiscard]] bool isStepKey(std::string_view key) const;
  /// Whether any record had the step key that was given.
  [[nodiscard]] bool sawFirstStepKey() const { return sawFirstStepKey_; }
  [[noreturn]] void reject(int line, std::string_view problem) const;

  [[nodiscard]] const std::string& path() const { return path_; }
  [[nodiscard]] LogFormat format() const { return format_; }
  /// Each step's values are in the order of the file.
  [[nodiscard]] const std::map<Step, std::vector<LoggedValue>>& steps() const { return steps_; }

 private:
  [[nodiscard]] Step takeStep(std::vector<Field>& record, int line);

  std::string path_;
  LogFormat format_;
  KeyTable* keys_;
  std::vector<std::string> stepKeys_;  ///< Folded, the likeliest first.
  std::map<Step, std::vector<LoggedValue>> steps_;
  std::map<std::int64_t, int> countedByRank_;
  std::size_t values_ = 0;
  bool sawFirstStepKey_ = false;
};

/// Tells the format from the content. Throws kInvalidArgument with the file, the line and the cause.
[[nodiscard]] Log readLog(const std::string& path, KeyTable& keys, const std::optional<std::string>& stepKey = {});

}  // namespace crossdock::tools
