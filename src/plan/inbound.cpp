#include "plan/inbound.hpp"

#include <fmt/core.h>

#include <algorithm>

#include "base/codec.hpp"
#include "crossdock/error.hpp"
#include "plan/table.hpp"

namespace crossdock::plan {
namespace {

void checkCountable(std::int64_t rows) {
  if (rows > kMaxRows) {
    throw Error(ErrorCode::kOverflow,
                fmt::format("{} rows arrive, but an output holds at most {}; split the batch", rows, kMaxRows));
  }
}

}  // namespace

Extent extentFor(Load& load, const Shape& shape, std::size_t experts) {
  const auto count = static_cast<std::int64_t>(experts);
  if (shape.expertStride) {
    load.rows = std::min(load.rows, *shape.expertStride);
    Extent extent{.rows = count * *shape.expertStride, .records = load.records};
    for (std::int64_t expert = 0; expert < count; ++expert) {
      extent.filled.push_back({expert * *shape.expertStride, base::roundUp(load.rows, shape.alignment)});
    }
    return extent;
  }
  const std::int64_t padding = shape.layout == Layout::kExpert ? count * (shape.alignment - 1) : 0;
  const std::int64_t filled = std::min(load.rows + padding, shape.capacity.value_or(kMaxRows));
  load.rows = filled - padding;
  return {.rows = shape.capacity.value_or(filled), .records = load.records, .filled = {{0, filled}}};
}

Inbound::Inbound(int ranks, std::size_t localExperts)
    : countsFrom(ranks * localExperts), sourceStarts(ranks + 1), counts(localExperts) {}

void Inbound::add(int source, std::int32_t tokens, std::span<const std::int32_t> selections) {
  std::int32_t signs = tokens;
  for (const std::int32_t count : selections) signs |= count;
  if (signs < 0 || selections.size() != experts()) throw Error(ErrorCode::kProtocol, "its counts are impossible");
  sourceStarts[source + 1] = tokens;
  std::copy(selections.begin(), selections.end(), countsFrom.data() + source * experts());
  for (std::size_t expert = 0; expert < selections.size(); ++expert) counts[expert] += selections[expert];
}

void Inbound::arrange(const Shape& shape) {
  for (std::int32_t& start : sourceStarts) {
    extent.records += start;
    checkCountable(extent.records);
    start = static_cast<std::int32_t>(extent.records);
  }

  std::int64_t rows = extent.records;
  if (shape.layout == Layout::kExpert) {
    rows = 0;
    expertStarts.resize(experts());
    for (std::size_t expert = 0; expert < experts(); ++expert) {
      const std::int64_t padded =
          shape.alignment == 1 ? counts[expert] : base::roundUp(counts[expert], shape.alignment);
      expertStarts[expert] = rows;
      if (shape.expertStride) {
        if (padded > *shape.expertStride) {
          throw Error(ErrorCode::kOverflow,
                      fmt::format("{} rows arrive for local expert {}, but expertStride is {}; raise it",
                                  counts[expert], expert, *shape.expertStride));
        }
        extent.filled.push_back({rows, padded});
      }
      rows += shape.expertStride.value_or(padded);
      checkCountable(rows);
    }
    startsFrom.resize(countsFrom.size());
    std::copy(expertStarts.begin(), expertStarts.end(), startsFrom.begin());
    for (std::size_t i = experts(); i < startsFrom.size(); ++i) {
      startsFrom[i] = startsFrom[i - experts()] + countsFrom[i - experts()];
    }
  }

  if (shape.capacity && rows > *shape.capacity) {
    throw Error(ErrorCode::kOverflow,
                fmt::format("{} rows arrive, but capacity is {}; raise it", rows, *shape.capacity));
  }
  if (!shape.expertStride) extent.filled = {{0, rows}};
  extent.rows = shape.capacity.value_or(rows);
}

void Inbound::appendShare(int source, std::vector<std::int32_t>& shares) const {
  shares.push_back(sourceStarts[source]);
  shares.push_back(sourceStarts[source + 1] - sourceStarts[source]);
  if (startsFrom.empty()) return;
  for (const auto* table : {&startsFrom, &countsFrom}) {
    const std::int32_t* first = table->data() + source * experts();
    shares.insert(shares.end(), first, first + experts());
  }
}

std::vector<RowRange> Inbound::rowsOf(int source) const {
  if (startsFrom.empty()) return {{sourceStarts[source], sourceStarts[source + 1] - sourceStarts[source]}};
  std::vector<RowRange> ranges;
  for (std::size_t i = source * experts(); i < (source + 1) * experts(); ++i) {
    ranges.push_back({startsFrom[i], countsFrom[i]});
  }
  return ranges;
}

}  // namespace crossdock::plan
