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

}  // namespace

Layout Route::layout() const { return tablesOf(*this).shape.layout; }
const Placement& Route::placement() const { return tablesOf(*this).atlas->placement(); }
std::int64_t Route::tokens() const { return tablesOf(*this).legs.front().tokens; }
int Route::topk() const { return tablesOf(*this).topk; }
std::int64_t Route::rows() const { return tablesOf(*this).inbound.extent.rows; }
std::span<const std::int64_t> Route::counts() const { return tablesOf(*this).inbound.counts; }
std::span<const std::int64_t> Route::expertStarts() const { return tablesOf(*this).inbound.expertStarts; }
std::int64_t Route::receivedTokens() const { return tablesOf(*this).inbound.extent.records; }
std::span<const std::int32_t> Route::sourceStarts() const { return tablesOf(*this).inbound.sourceStarts; }
std::span<const std::int32_t> Route::sourceTokens() const { return tablesOf(*this).records.sourceTokens; }
std::span<const std::int32_t> Route::localExperts() const { return tablesOf(*this).records.localExperts; }
std::span<const std::int32_t> Route::slotRows() const { return tablesOf(*this).records.slotRows; }

std::span<const std::int32_t> Route::countsFrom(int source) const {
  if (source < 0 || source >= placement().ranks()) {
    throw Error(ErrorCode::kInvalidArgument,
                fmt::format("source is {}; give a rank from 0 to {}", source, placement().ranks() - 1));
  }
  const plan::Inbound& inbound = tables_->inbound;
  return std::span(inbound.countsFrom).subspan(source * inbound.experts(), inbound.experts());
}

}  // namespace crossdock
