#pragma once

#include <array>
#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "crossdock/route.hpp"
#include "plan/atlas.hpp"
#include "plan/inbound.hpp"
#include "plan/leg.hpp"
#include "plan/outbound.hpp"

namespace crossdock::plan {

/// What an owner knows of each token that it received.
struct Records {
  Table<std::int32_t> sourceTokens;  ///< [records]
  Table<std::int32_t> localExperts;  ///< [records, K]
  Table<std::int32_t> slotRows;      ///< [records, K]
  Table<float> weights;              ///< [records, K], if the dispatch carried any.
};

/// The part of a route that lies on a GPU. The host's tables then hold only the route's sizes and, if the host had to
/// wait for them, the counts.
struct DeviceTables {
  std::array<Tensor, static_cast<std::size_t>(RouteTable::kSlotRows) + 1> tables;
  bool countsOnHost = false;
};

/// Everything behind a Route, on one rank. Never changed once its dispatch is complete.
struct RouteTables {
  /// Step four of planning: the owner retraces the deal from the tokens and global ids that the holders wrote down.
  /// Those of `lost` sources (one flag per rank) are not read.
  void retrace(const std::int32_t* sourceTokens, const std::int32_t* ids, std::span<const std::uint8_t> lost);

  std::shared_ptr<const void> exchange;  ///< Identifies the exchange, which counts its routes by this pointer's users.
  std::uint64_t call = 0;
  std::shared_ptr<const Atlas> atlas;
  Shape shape;
  int topk = 0;
  bool masked = false;
  bool weighted = false;

  // As a source.
  Shipments shipments;
  // As a holder: a leg for each source in Paths::held, its own first, and how far into each member's output they reach.
  std::vector<Leg> legs;
  std::vector<Load> memberSizes;
  // As an owner.
  Inbound inbound;
  Records records;

  std::shared_ptr<const DeviceTables> device;  ///< Null on the CPU.
};

}  // namespace crossdock::plan
