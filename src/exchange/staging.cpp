#include "exchange/staging.hpp"

#include <algorithm>

#include "exchange/tensors.hpp"

namespace crossdock::exchange {

Staging::Staging(Context& context, const plan::RouteTables& route, const Recipe& recipe, bool presums)
    : context_(context), route_(route), recipe_(recipe), presums_(presums) {
  const plan::Inbound& inbound = route.inbound;
  const std::vector<int>& holderOf = context.paths(route.masked).holderOf;
  for (std::size_t source = 0; source < holderOf.size(); ++source) {
    const std::int64_t count = inbound.sourceStarts[source + 1] - inbound.sourceStarts[source];
    if (count > 0 && holderOf[source] != 0 && context.masked[source] == 0)
      remaining_.push_back({inbound.sourceStarts[source], count});
  }
  // Staged rows keep their numbers, so readers need no second table.
  const bool perRecord = presums || route.shape.layout == Layout::kRank;
  const std::span<const plan::RowRange> filled = perRecord ? remaining_ : inbound.extent.filled;
  lease_ = leaseRows(context.heap(), recipe.dtype, presums ? inbound.extent.records : inbound.extent.rows,
                     static_cast<std::int64_t>(recipe.cols), filled);
  std::size_t rows = 0;
  for (const plan::RowRange range : filled) rows += range.count;
  batch_.emplace(context.stagingStores, rows * recipe.rowBytes);
  std::reverse(remaining_.begin(), remaining_.end());
}

bool Staging::advance(const float* weights) {
  const std::size_t recordBytes = recipe_.rowBytes * (route_.shape.layout == Layout::kRank ? 1 : recipe_.topk);
  for (std::int64_t budget = context_.sliceOf(recordBytes); budget > 0 && !remaining_.empty();) {
    plan::RowRange& range = remaining_.back();
    const std::int64_t count = std::min(budget, range.count);
    const auto write = [&](int worker, std::int64_t first, std::int64_t last) {
      const device::IeeeMode mode;
      for (std::int64_t record = first; record < last; ++record) stage(record, weights, context_.summers[worker]);
      device::fenceStores();
    };
    batch_->time([&] { context_.workers.forEach(range.first, range.first + count, recordBytes, write); });
    budget -= count;
    range = {range.first + count, range.count - count};
    if (range.count == 0) remaining_.pop_back();
  }
  if (remaining_.empty()) batch_->finish();
  return remaining_.empty();
}

void Staging::stage(std::int64_t record, const float* weights, Summer& summer) const {
  const std::int32_t* rows = &route_.records.slotRows[record * recipe_.topk];
  const auto place = [&](std::int64_t row) { return lease_->data() + row * recipe_.rowBytes; };
  if (presums_)
    return summer.presum(rows, weights != nullptr ? weights + record * recipe_.topk : nullptr, place(record),
                         batch_->store());

  const Readable& own = recipe_.members.front();
  const auto copy = [&](std::int64_t row) {
    std::byte* const target = place(row);
    device::copyRow(own.rows + row * own.stride, {&target, 1}, recipe_.rowBytes, batch_->store());
  };
  if (route_.shape.layout == Layout::kRank) return copy(record);
  for (const std::int32_t row : std::span(rows, recipe_.topk)) {
    if (row >= 0) copy(row);
  }
}

}  // namespace crossdock::exchange
