#pragma once

#include <span>

#include "measure/page/html.hpp"
#include "measure/page/page.hpp"

namespace crossdock::tools {

[[nodiscard]] Html drawTiles(std::span<const Tile> tiles);
/// The view's tiles, its comparison, time by phase, traffic, waits and expert loads.
[[nodiscard]] Html drawView(const View& view);

[[nodiscard]] Html styleSheet();

}  // namespace crossdock::tools
