#include "common/input/spelling.hpp"

#include <algorithm>
#include <numeric>
#include <vector>

#include "common/text.hpp"

namespace crossdock::tools {
namespace {

std::size_t editDistance(std::string_view a, std::string_view b) {
  std::vector<std::size_t> row(b.size() + 1);
  std::iota(row.begin(), row.end(), 0);
  std::vector<std::size_t> above = row;
  std::vector<std::size_t> twoAbove = row;
  for (std::size_t i = 1; i <= a.size(); ++i) {
    twoAbove.swap(above);
    above.swap(row);
    row[0] = i;
    for (std::size_t j = 1; j <= b.size(); ++j) {
      row[j] = std::min({above[j] + 1, row[j - 1] + 1, above[j - 1] + (a[i - 1] == b[j - 1] ? 0 : 1)});
      if (i > 1 && j > 1 && a[i - 1] == b[j - 2] && a[i - 2] == b[j - 1])
        row[j] = std::min(row[j], twoAbove[j - 2] + 1);
    }
  }
  return row.back();
}

}  // namespace

std::optional<std::string> nearestName(std::string_view word, std::span<const std::string> names, std::size_t limit) {
  std::optional<std::string> nearest;
  for (const std::string& name : names) {
    if (word.size() > name.size() + limit || name.size() > word.size() + limit) continue;
    const std::size_t distance = folded(word) == folded(name) ? 0 : editDistance(word, name);
    if (distance == 0) return name;
    if (distance > limit) continue;
    nearest = name;
    limit = distance - 1;
  }
  return nearest;
}

std::optional<std::string> misspeltName(std::string_view name, std::span<const std::string> names) {
  if (std::find(names.begin(), names.end(), name) != names.end()) return std::nullopt;
  // Short names that differ by two letters are often both real: num_layers and num_labels.
  const std::size_t length = name.substr(name.rfind('.') + 1).size();
  return nearestName(name, names, length >= 14 ? 2 : length >= 6 ? 1 : 0);
}

}  // namespace crossdock::tools
