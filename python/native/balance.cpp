#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "arguments.hpp"
#include "bindings.hpp"
#include "common/model/placement_file.hpp"
#include "route.hpp"

namespace crossdock::python {
namespace {

std::vector<std::int64_t> readExpertLoads(nb::handle values) {
  if (!nb::isinstance<nb::iterable>(values) || nb::isinstance<nb::dict>(values)) {
    reject("expert_loads", values, "a list with a count for each expert");
  }
  std::vector<std::int64_t> loads;
  for (const nb::handle value : values) loads.push_back(readInt64("an element of expert_loads", value));
  return loads;
}

std::string readLayerName(std::string_view name, nb::handle layer) {
  if (nb::isinstance<nb::str>(layer)) return readString(name, layer);
  if (PyIndex_Check(layer.ptr()) == 0) reject(name, layer, "a whole number or a string");
  return std::to_string(readInt64(name, layer));
}

/// From os.fsencode.
std::string readPath(const nb::bytes& path) {
  std::string text(path.c_str(), path.size());
  if (text.find('\0') != std::string::npos) throw Error(ErrorCode::kInvalidArgument, "path has a null byte; remove it");
  return text;
}

nb::tuple balanceLoads(nb::handle expertLoads, nb::handle ranks, nb::handle limit) {
  const std::vector<std::int64_t> loads = readExpertLoads(expertLoads);
  const int rankCount = readInt("ranks", ranks);
  const BalanceOptions options{readOptional(readInt, "max_experts_per_rank", limit)};
  const Balanced result = withoutGil([&] { return balance(loads, rankCount, options); });
  return nb::make_tuple(result.placement, result.placement.loadsOfRanks(loads), result.maxLoad, result.lowerBound,
                        result.gap());
}

Placement loadPlacement(const nb::bytes& path, nb::handle layer) {
  return tools::readPlacementFile(readPath(path), readOptional(readLayerName, "layer", layer)).placement;
}

void savePlacements(const nb::bytes& path, const nb::dict& placements) {
  std::vector<tools::LayerPlacement> layers;
  for (const auto [layer, placement] : placements) {
    layers.push_back({readOptional(readLayerName, "a layer", layer), readPlacement("placement", placement)});
  }
  tools::writePlacementFile(readPath(path), layers);
}

}  // namespace

void bindBalance(nb::module_& module) {
  const auto any = nb::arg().none();
  module.def("balance", balanceLoads, any, any, any);
  module.def("load_placement", loadPlacement, nb::arg(), any);
  module.def("save_placements", savePlacements);
}

}  // namespace crossdock::python
