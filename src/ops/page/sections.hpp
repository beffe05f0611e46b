#pragma once

#include <span>

#include "ops/page/html.hpp"
#include "ops/page/page.hpp"

namespace crossdock::ops {

[[nodiscard]] Html drawTiles(std::span<const Tile> tiles);
/// The view's tiles, its comparison, time by phase, traffic, waits and expert loads.
[[nodiscard]] Html drawView(const View& view);

[[nodiscard]] Html styleSheet();

}  // namespace crossdock::ops
