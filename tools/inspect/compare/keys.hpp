#pragma once

// The names under which logs keep their values.

#include <cstddef>
#include <cstdint>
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

}  // namespace crossdock::tools
