#include "common/model/labels.hpp"

#include <algorithm>
#include <cctype>
#include <cmath>
#include <cstdint>
#include <vector>

#include "common/text.hpp"

namespace crossdock::tools {

std::string labelOf(std::string_view text) {
  std::string label(trimmed(text));
  // Spreadsheets and NumPy write whole numbers as "7,0" or "7.0e+00".
  std::string digits = label;
  std::replace(digits.begin(), digits.end(), ',', '.');
  if (const auto number = parseReal(digits); number && *number == std::floor(*number) && std::fabs(*number) < 1e15) {
    return std::to_string(static_cast<std::int64_t>(*number));
  }
  for (char& c : label) c = static_cast<char>(std::tolower(static_cast<unsigned char>(c)));
  return label;
}

std::string listLabels(std::span<const std::string> labels) {
  constexpr std::size_t kMostShown = 8;
  std::vector<std::string> shown;
  for (const std::string& label : labels.first(std::min(labels.size(), kMostShown))) shown.push_back(inQuotes(label));
  if (labels.size() > kMostShown) shown.emplace_back("...");
  return joined(shown, ", ");
}

}  // namespace crossdock::tools
