#include "exchange/output.hpp"

#include <algorithm>
#include <cstring>

#include "exchange/tensors.hpp"

namespace crossdock::exchange {

Output::Output(node::Heap& heap, const CargoSizes& sizes, const plan::Extent& extent)
    : sizes_(sizes), size_{extent.rows, extent.records}, planes_(sizes, size_) {
  std::vector<node::Range> backed;
  backed.reserve(1 + 2 * extent.filled.size());
  backed.push_back({0, planes_.scales});
  appendBytesOf(extent.filled, planes_.scales, sizes.scales, backed);
  appendBytesOf(extent.filled, planes_.rows, sizes.row, backed);
  lease_ = heap.lease(planes_.end, backed);
}

void Output::fitTo(const plan::RouteTables& route) {
  const plan::Inbound& inbound = route.inbound;
  if (inbound.extent.rows < size_.rows) lease_->truncate(planes_.rows + inbound.extent.rows * sizes_.row);
  if (route.shape.alignment == 1) return;
  for (std::size_t expert = 0; expert < inbound.expertStarts.size(); ++expert) {
    const std::int64_t count = inbound.counts[expert];
    zero({inbound.expertStarts[expert] + count, base::roundUp(count, route.shape.alignment) - count});
  }
}

Output Output::movedAway(node::Heap& heap, const plan::Extent& extent) const {
  Output copy(heap, sizes_, {size_.rows, size_.records, extent.filled});
  std::vector<node::Range> ranges{{0, planes_.scales}};
  appendBytesOf(extent.filled, planes_.scales, sizes_.scales, ranges);
  appendBytesOf(extent.filled, planes_.rows, sizes_.row, ranges);
  for (const node::Range range : ranges) std::memcpy(copy.at<void>(range.begin), at<void>(range.begin), range.size());
  return copy;
}

void Output::eraseSource(const plan::Inbound& inbound, int source) {
  for (const plan::RowRange rows : inbound.rowsOf(source)) zero(rows);
}

void Output::zero(plan::RowRange rows) {
  std::memset(at<void>(planes_.scales + rows.first * sizes_.scales), 0, rows.count * sizes_.scales);
  std::memset(at<void>(planes_.rows + rows.first * sizes_.row), 0, rows.count * sizes_.row);
}

void Output::readRecords(plan::RouteTables& route, std::span<const std::uint8_t> lost) const {
  route.retrace(at<std::int32_t>(0), at<std::int32_t>(planes_.ids), lost);
  if (sizes_.weights == 0) return;
  const float* weights = at<float>(planes_.weights);
  route.records.weights.resize(route.records.slotRows.size());
  base::copyBytes(route.records.weights.data(), weights, route.records.weights.size() * sizeof(float));
}

void Output::deliver(const plan::RouteTables& route, std::span<const std::uint8_t> lost, const Tensor& x,
                     const std::optional<Tensor>& scales, Dispatched& result) const {
  const std::int64_t rows = route.inbound.extent.rows;
  result.rows = tensorIn(lease_, planes_.rows, x.dtype, rows, x.cols);
  if (scales) result.scales = tensorIn(lease_, planes_.scales, scales->dtype, rows, scales->cols);
  if (sizes_.weights != 0) result.weights = gatherWeights(route, lost);
  result.counts = route.inbound.counts;
  if (route.shape.layout != Layout::kRank) return;

  const Tensor& ids = result.ids.emplace(Tensor::empty(DType::kInt32, rows, route.topk));
  const auto& locals = route.records.localExperts;
  std::fill(std::copy(locals.begin(), locals.end(), ids.row<std::int32_t>(0)), ids.row<std::int32_t>(rows), -1);
  for (std::size_t source = 0; source < lost.size(); ++source) {
    if (lost[source] == 0) continue;
    const auto& starts = route.inbound.sourceStarts;
    std::fill(ids.row<std::int32_t>(starts[source]), ids.row<std::int32_t>(starts[source + 1]), -1);
  }
}

Tensor Output::gatherWeights(const plan::RouteTables& route, std::span<const std::uint8_t> lost) const {
  const bool perExpert = route.shape.layout == Layout::kExpert;
  // Other ranks' slots go to element -1, which spares a branch. Sixteen spare rows keep the rest aligned.
  constexpr std::int64_t kSpareRows = 16;
  Tensor tensor = Tensor::empty(DType::kFP32, route.inbound.extent.rows + kSpareRows, perExpert ? 1 : route.topk);
  tensor.data = tensor.row(kSpareRows);
  tensor.rows -= kSpareRows;
  auto* const out = tensor.row<float>(0);
  std::fill(out, tensor.row<float>(tensor.rows), 0.0F);
  const float* const sent = at<float>(planes_.weights);
  const std::int32_t* const rows = route.records.slotRows.data();
  const auto& starts = route.inbound.sourceStarts;
  const std::int64_t topk = route.topk;
  for (std::size_t source = 0; source < lost.size(); ++source) {
    if (lost[source] != 0) continue;
    for (std::int64_t i = starts[source] * topk; i < starts[source + 1] * topk; ++i) {
      out[perExpert ? rows[i] : i | (rows[i] >> 31)] = sent[i];
    }
  }
  return tensor;
}

}  // namespace crossdock::exchange
