#pragma once

// The file that `crossdock balance` writes, and that --placement and Python read. docs/formats.md gives its format.

#include <optional>
#include <span>
#include <string>

#include "crossdock/placement.hpp"

namespace crossdock::tools {

struct LayerPlacement {
  std::optional<std::string> layer;  ///< Without one, it is the only placement of its file and serves every layer.
  Placement placement;
};

/// `layer` may be left out if the file has one placement. Throws kInvalidArgument.
[[nodiscard]] LayerPlacement readPlacementFile(const std::string& path, const std::optional<std::string>& layer);

/// Replaces the file atomically. Throws kInvalidArgument for placements that could not be read back, or kSystem.
void writePlacementFile(const std::string& path, std::span<const LayerPlacement> layers);

}  // namespace crossdock::tools
