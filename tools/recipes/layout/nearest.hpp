#pragma once

#include <cstdint>
#include <map>
#include <vector>

#include "recipes/layout/rules.hpp"

namespace crossdock::tools {

using LayoutChanges = std::map<LayoutField, std::int64_t>;

/// Up to six ways to make `sizes` keep every rule, all with the fewest changes that were found to do so. Those that
/// keep the world size and the global batch come first, and then those that change their sizes least. The model's
/// shape is never changed. Empty if the layout is valid, or nothing near it is.
[[nodiscard]] std::vector<LayoutChanges> nearestLayouts(const Sizes& sizes);

}  // namespace crossdock::tools
