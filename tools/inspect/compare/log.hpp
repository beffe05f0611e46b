#pragma once

// A run's logged values by step, whatever format they came in.

#include <compare>

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

namespace crossdock::tools {

/// Numbers the keys of the logs that are compared, in the order in which they first appear. Letter case does not
/// count, and a space or a hyphen is the same as an underscore.
class KeyTable {
 public:
  static constexpr std::size_t kMaxKeys = 65'536;
  static constexpr std::size_t kMaxKeyBytes = 1024;

  std::uint32_t numberOf(const std::string& key);
  /// As each was first spelled.
  [[nodiscard]] const std::vector<std::string>& names() const { return names_; }

 private:
  std::unordered_map<std::string, std::uint32_t> numbers_;
  std::vector<std::string> names_;
};

/// Whether the key is about time, speed, memory or power, which no two runs share.
[[nodiscard]] bool isMeasurement(std::string_view key);

/// Whether a shell pattern, such as "eval/*", matches the key, by KeyTable's idea of sameness.
[[nodiscard]] bool matchesKey(std::string_view pattern, std::string_view key);

/// Values stay text, so that no bit is lost on the way. This is how one is written.
enum class Notation : std::uint8_t {
  kText,
  kInteger,  ///< Of any size.
  kNotFinite,
  kShortReal,  ///< Too few digits to tell two neighbouring 32-bit floats apart.
  kFullReal,   ///< Nine significant digits or more, or hexadecimal.
};

[[nodiscard]] Notation notationOf(std::string_view text);

/// Numbers are the same if they read as the same bits, however they are written: 0.5 is 5E-01 and 0x1p-1, but 0.0 is
/// not -0.0. An integer is never rounded. NaN is the same as a NaN of its sign.
[[nodiscard]] bool sameValue(std::string_view a, std::string_view b);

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
