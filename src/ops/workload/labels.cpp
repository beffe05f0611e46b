#include "ops/workload/labels.hpp"

#include <algorithm>
#include <cctype>
#include <vector>

#include "ops/text.hpp"

namespace crossdock::ops {

std::string labelOf(std::string_view text) {
  std::string label(trimmed(text));
  // Data frames and spreadsheets write whole numbers with decimals.
  const std::size_t mark = std::min(label.find_first_of(".,"), label.size());
  const auto number = parseInteger(std::string_view(label).substr(0, mark));
  if (number && label.find_first_not_of('0', mark + 1) == std::string::npos) return std::to_string(*number);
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

}  // namespace crossdock::ops
