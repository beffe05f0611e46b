#pragma once

#include <string>
#include <vector>

#include "recipes/layout/fields.hpp"

namespace crossdock::tools {

/// Fills the fields that `layout` lacks from words such as "TP1/PP4/EP64", "PP=1", "GBS/MBS 2048/1", "SP off",
/// "sequence length 4096", "1,024 H100 GPUs" and "HybridEP". A size in a chain joined by slashes outranks one that
/// stands alone. A field whose mentions still disagree stays unknown, with a note. DP is never read, since cards mean
/// now the dense and now the expert DP by it.
void addFromProse(ParallelLayout& layout, const Node& prose, std::vector<std::string>& notes);

}  // namespace crossdock::tools
