#include "plan/route_tables.hpp"

#include <fmt/core.h>

#include <algorithm>

#include "crossdock/error.hpp"
#include "crossdock/route.hpp"

namespace crossdock {

void plan::RouteTables::retrace(const std::int32_t* sourceTokens, const std::int32_t* ids,
                                std::span<const std::uint8_t> lost) {
  const std::size_t slots = topk;
  const std::size_t experts = inbound.experts();
  records.sourceTokens.resize(inbound.extent.records);
  records.localExperts.resize(inbound.extent.records * slots);
  records.slotRows.resize(inbound.extent.records * slots);
  std::int32_t* const locals = records.localExperts.data();
  std::int32_t* const rows = records.slotRows.data();
  // Holders have checked the ids. Clamping them only keeps a scribble in shared memory from leading outside the table.
  const Atlas::Entry* const entries = &(*atlas)[-1];
  const auto lastEntry = static_cast<std::uint32_t>(atlas->placement().experts());
  // Element 0 stands for other ranks' slots and stays -1, which spares a branch that no predictor could learn.
  std::vector<std::int32_t> nextRow(shape.layout == Layout::kExpert ? experts + 1 : 0, -1);

  for (std::size_t source = 0; source < lost.size(); ++source) {
    const std::size_t first = inbound.sourceStarts[source];
    const std::size_t last = inbound.sourceStarts[source + 1];
    if (first == last) continue;
    if (lost[source] != 0) {
      std::fill(records.sourceTokens.data() + first, records.sourceTokens.data() + last, -1);
      std::fill(locals + first * slots, locals + last * slots, -1);
      std::fill(rows + first * slots, rows + last * slots, -1);
      continue;
    }
    std::copy(sourceTokens + first, sourceTokens + last, records.sourceTokens.data() + first);
    for (std::size_t i = first * slots; i < last * slots; ++i) {
      locals[i] = entries[std::min(static_cast<std::uint32_t>(ids[i]) + 1, lastEntry)].local;
    }

    if (shape.layout == Layout::kRank) {
      for (std::size_t record = first; record < last; ++record) {
        for (std::size_t i = record * slots; i < (record + 1) * slots; ++i) {
          rows[i] = static_cast<std::int32_t>(record) | (locals[i] >> 31);
        }
      }
      continue;
    }
    std::copy_n(inbound.startsFrom.data() + source * experts, experts, nextRow.data() + 1);
    for (std::size_t i = first * slots; i < last * slots; ++i) {
      rows[i] = nextRow[locals[i] + 1];
      nextRow[locals[i] + 1] += locals[i] >= 0 ? 1 : 0;
    }
    for (std::size_t i = source * experts, expert = 0; expert < experts; ++i, ++expert) {
      if (nextRow[expert + 1] != inbound.startsFrom[i] + inbound.countsFrom[i]) {
        throw Error(ErrorCode::kProtocol, fmt::format("the ids of rank {} contradict its counts", source),
                    {static_cast<int>(source)});
      }
    }
  }
}

namespace {

const plan::RouteTables& tablesOf(const Route& route) {
  if (!route.tables()) throw Error(ErrorCode::kInvalidArgument, "the route is empty; use one that dispatch returned");
  return *route.tables();
}

[[noreturn]] void rejectOnHost() {
  throw Error(ErrorCode::kInvalidArgument, "this table of the route is only on the GPU; use Route::table()");
}

const plan::Inbound& inboundOf(const Route& route) {
  const plan::RouteTables& tables = tablesOf(route);
  if (tables.device && !tables.device->countsOnHost) rejectOnHost();
  return tables.inbound;
}

const plan::Records& recordsOf(const Route& route) {
  if (tablesOf(route).device) rejectOnHost();
  return route.tables()->records;
}

}  // namespace

Layout Route::layout() const { return tablesOf(*this).shape.layout; }
const Placement& Route::placement() const { return tablesOf(*this).atlas->placement(); }
std::int64_t Route::tokens() const { return tablesOf(*this).legs.front().tokens; }
int Route::topk() const { return tablesOf(*this).topk; }
std::int64_t Route::rows() const { return tablesOf(*this).inbound.extent.rows; }
std::span<const std::int64_t> Route::counts() const { return inboundOf(*this).counts; }
std::span<const std::int64_t> Route::expertStarts() const { return inboundOf(*this).expertStarts; }
std::int64_t Route::receivedTokens() const { return inboundOf(*this).extent.records; }
std::span<const std::int32_t> Route::sourceStarts() const { return inboundOf(*this).sourceStarts; }
std::span<const std::int32_t> Route::sourceTokens() const { return recordsOf(*this).sourceTokens; }
std::span<const std::int32_t> Route::localExperts() const { return recordsOf(*this).localExperts; }
std::span<const std::int32_t> Route::slotRows() const { return recordsOf(*this).slotRows; }

Tensor Route::table(RouteTable which) const {
  const plan::RouteTables& tables = tablesOf(*this);
  if (tables.device && which <= RouteTable::kSlotRows) return tables.device->tables[static_cast<std::size_t>(which)];
  const auto view = [this](const auto& values, std::size_t rows, std::size_t cols) {
    Tensor tensor = Tensor::view(values.data(), sizeof values[0] == 8 ? DType::kInt64 : DType::kInt32,
                                 static_cast<std::int64_t>(rows), static_cast<std::int64_t>(cols));
    tensor.owner = std::const_pointer_cast<plan::RouteTables>(tables_);
    return tensor;
  };
  const plan::Inbound& inbound = tables.inbound;
  switch (which) {
    case RouteTable::kCounts:
      return view(inbound.counts, 1, inbound.experts());
    case RouteTable::kExpertStarts:
      return view(inbound.expertStarts, 1, inbound.expertStarts.size());
    case RouteTable::kCountsFrom:
      return view(inbound.countsFrom, placement().ranks(), inbound.experts());
    case RouteTable::kSourceStarts:
      return view(inbound.sourceStarts, 1, inbound.sourceStarts.size());
    case RouteTable::kSourceTokens:
      return view(tables.records.sourceTokens, inbound.extent.records, 1);
    case RouteTable::kLocalExperts:
      return view(tables.records.localExperts, inbound.extent.records, tables.topk);
    case RouteTable::kSlotRows:
      return view(tables.records.slotRows, inbound.extent.records, tables.topk);
  }
  throw Error(ErrorCode::kInvalidArgument, fmt::format("which is {}; give a RouteTable", static_cast<int>(which)));
}

std::span<const std::int32_t> Route::countsFrom(int source) const {
  if (source < 0 || source >= placement().ranks()) {
    throw Error(ErrorCode::kInvalidArgument,
                fmt::format("source is {}; give a rank from 0 to {}", source, placement().ranks() - 1));
  }
  const plan::Inbound& inbound = inboundOf(*this);
  return std::span(inbound.countsFrom).subspan(source * inbound.experts(), inbound.experts());
}

}  // namespace crossdock
