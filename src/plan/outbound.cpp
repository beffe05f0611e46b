#include "plan/outbound.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <cstring>

#include "crossdock/error.hpp"

namespace crossdock::plan {
namespace {

[[noreturn]] void rejectId(std::int64_t token, std::int64_t slot, std::int64_t id, int experts) {
  throw Error(
      ErrorCode::kInvalidArgument,
      fmt::format("expertIds has {} at token {}, slot {}; use a global id from 0 to {}, or -1 to select nothing", id,
                  token, slot, experts - 1));
}

template <typename Id>
void readIds(const Tensor& tensor, const Atlas& atlas, std::int32_t* out) {
  const std::size_t step = tensor.colStride * sizeof(Id);
  const std::int64_t topk = tensor.cols;
  for (std::int64_t token = 0; token < tensor.rows; ++token) {
    const std::byte* row = tensor.row(token);
    for (std::int64_t slot = 0; slot < topk; ++slot) {
      Id id;
      std::memcpy(&id, row + slot * step, sizeof id);
      if (!atlas.isId(id)) rejectId(token, slot, id, atlas.placement().experts());
      *out++ = static_cast<std::int32_t>(id);
    }
  }
}

}  // namespace

Outbound::Outbound(const Tensor& expertIds, const Atlas& atlas, const Paths& paths)
    : ids(expertIds.rows * expertIds.cols),
      selections(atlas.placement().experts()),
      tokensTo(atlas.placement().ranks()),
      shipments(paths.gateways.size()) {
  if (expertIds.dtype == DType::kInt64) {
    readIds<std::int64_t>(expertIds, atlas, ids.data());
  } else {
    readIds<std::int32_t>(expertIds, atlas, ids.data());
  }

  const auto tokens = static_cast<std::int32_t>(expertIds.rows);
  const auto topk = static_cast<std::int32_t>(expertIds.cols);
  std::vector<std::int32_t> lastToken(tokensTo.size(), -1);
  const std::int32_t* id = ids.data();
  for (std::int32_t token = 0; token < tokens; ++token) {
    for (const std::int32_t* end = id + topk; id != end; ++id) {
      if (*id < 0) continue;
      const std::int32_t rank = atlas[*id].rank;
      ++selections[*id];
      // Whether a rank is new to a token is a coin toss, so no branch depends on it.
      tokensTo[rank] += lastToken[rank] != token ? 1 : 0;
      lastToken[rank] = token;
    }
  }

  if (shipments.empty()) return;
  const std::size_t typical = std::min<std::size_t>(tokens, 2 * ids.size() / shipments.size());
  for (auto& shipment : shipments) shipment.reserve(typical);
  id = ids.data();
  for (std::int32_t token = 0; token < tokens; ++token) {
    for (const std::int32_t* end = id + topk; id != end; ++id) {
      const int gateway = *id < 0 ? -1 : paths.gatewayIndexOf[atlas[*id].rank];
      if (gateway < 0) continue;
      auto& shipment = shipments[gateway];
      if (shipment.empty() || shipment.back() != token) shipment.push_back(token);
    }
  }
}

Load Outbound::heaviestLoad(const Placement& placement, const Shape& shape) const {
  Load load{.records = *std::max_element(tokensTo.begin(), tokensTo.end())};
  if (shape.layout == Layout::kRank) {
    load.rows = load.records;
  } else if (shape.expertStride) {
    load.rows = *std::max_element(selections.begin(), selections.end());
  } else {
    for (int rank = 0; rank < placement.ranks(); ++rank) {
      std::int64_t rows = 0;
      for (const int expert : placement.expertsOf(rank)) rows += selections[expert];
      load.rows = std::max(load.rows, rows);
    }
  }
  return load;
}

}  // namespace crossdock::plan
