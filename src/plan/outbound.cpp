#include "plan/outbound.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <cstring>

#include "crossdock/error.hpp"

namespace crossdock::plan {
namespace {

template <typename Id>
void readIds(const Tensor& tensor, int experts, std::int32_t* __restrict out) {
  const auto idAt = [](const std::byte* place) {
    Id id;
    std::memcpy(&id, place, sizeof id);
    return id;
  };
  using Unsigned = std::make_unsigned_t<Id>;
  const Tensor packed = tensor.colStride == 1 && tensor.rowStride == tensor.cols ? tensor : tensor.clone();
  const std::byte* const in = packed.row(0);
  const std::int64_t count = tensor.rows * tensor.cols;
  // The sign bit collects ids below -1 and from `experts` on, which leaves a loop that vectorises.
  Unsigned signs = 0;
  for (std::int64_t i = 0; i < count; ++i) {
    const auto id = static_cast<Unsigned>(idAt(in + i * sizeof(Id)));
    signs |= (id + 1) | (static_cast<Unsigned>(experts) - 1 - id);
    out[i] = static_cast<std::int32_t>(id);
  }
  if (static_cast<Id>(signs) >= 0) return;
  for (std::int64_t i = 0; i < count; ++i) {
    const Id id = idAt(in + i * sizeof(Id));
    if (id < -1 || id >= experts) rejectId(i / tensor.cols, i % tensor.cols, id, experts);
  }
}

void countAndNumber(const std::int32_t* __restrict id, std::int32_t tokens, std::int32_t topk,
                    const Atlas::Entry* __restrict entries, std::int32_t* __restrict selections,
                    std::int32_t* __restrict tokensTo, std::int32_t* __restrict lastToken, Slot* __restrict slot) {
  for (std::int32_t token = 0; token < tokens; ++token) {
    for (const std::int32_t* end = id + topk; id != end; ++id, ++slot) {
      if (*id < 0) {
        *slot = kEmptySlot;
        continue;
      }
      const Atlas::Entry& entry = entries[*id];
      // Whether a rank is new to a token is a coin toss, so no branch depends on it.
      const std::int16_t leads = std::exchange(lastToken[entry.rank], token) != token ? 1 : 0;
      *slot = {entry.rank, selections[*id]++, (tokensTo[entry.rank] += leads) - 1,
               static_cast<std::int16_t>(entry.member), leads};
    }
  }
}

}  // namespace

void rejectId(std::int64_t token, std::int64_t slot, std::int64_t id, int experts) {
  throw Error(
      ErrorCode::kInvalidArgument,
      fmt::format("expertIds has {} at token {}, slot {}; use a global id from 0 to {}, or -1 to select nothing", id,
                  token, slot, experts - 1));
}

Outbound::Outbound(const Tensor& expertIds, const Atlas& atlas, const Paths& paths)
    : ids(expertIds.rows * expertIds.cols),
      selections(atlas.placement().experts()),
      tokensTo(atlas.placement().ranks()),
      slots(ids.size()),
      shipments(paths.gateways.size()) {
  if (expertIds.dtype == DType::kInt64) {
    readIds<std::int64_t>(expertIds, atlas.placement().experts(), ids.data());
  } else {
    readIds<std::int32_t>(expertIds, atlas.placement().experts(), ids.data());
  }

  const auto tokens = static_cast<std::int32_t>(expertIds.rows);
  const auto topk = static_cast<std::int32_t>(expertIds.cols);
  std::vector<std::int32_t> lastToken(tokensTo.size(), -1);
  countAndNumber(ids.data(), tokens, topk, &atlas[0], selections.data(), tokensTo.data(), lastToken.data(),
                 slots.data());

  if (shipments.empty()) return;
  const std::size_t typical = std::min<std::size_t>(tokens, 2 * ids.size() / shipments.size());
  for (auto& shipment : shipments) shipment.reserve(typical);
  std::vector<std::int32_t> remoteRanks(topk);
  const Slot* slot = slots.data();
  for (std::int32_t token = 0; token < tokens; ++token) {
    std::size_t count = 0;
    for (const Slot* end = slot + topk; slot != end; ++slot) {
      remoteRanks[count] = slot->rank;
      count += slot->leads & static_cast<int>(slot->member < 0);
    }
    for (const std::int32_t rank : std::span(remoteRanks.data(), count)) {
      auto& shipment = shipments[paths.gatewayIndexOf[rank]];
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
