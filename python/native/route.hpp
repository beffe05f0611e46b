#pragma once

#include <cstdint>
#include <optional>
#include <string_view>
#include <vector>

#include "crossdock/route.hpp"
#include "tensors.hpp"

namespace crossdock::python {

/// A route, with what its dispatch told the host.
struct SavedRoute {
  Route route;
  std::int64_t alignment = 1;
  /// Missing on a GPU after a dispatch of fixed size.
  std::optional<std::vector<std::int64_t>> counts{};

  /// The output's rows that are not tails. Missing if `counts` is.
  [[nodiscard]] std::optional<std::vector<RowSpan>> filledRows() const;
};

[[nodiscard]] const SavedRoute& readRoute(nb::handle route);
[[nodiscard]] Placement readPlacement(std::string_view name, nb::handle placement);

/// Adds the classes Placement and Route.
void bindRoute(nb::module_& module);

}  // namespace crossdock::python
