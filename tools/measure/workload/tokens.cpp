#include "measure/workload/tokens.hpp"

#include <algorithm>
#include <cstring>

#include "measure/workload/scalars.hpp"

namespace crossdock::tools {
namespace {

constexpr float kSpread = 1.0F / 8;
/// FP8 codes use most of their range, and the scales bring them back to about kSpread.
constexpr float kFp8Spread = 64;

template <std::size_t Size>
void drawCodes(Random& random, const std::byte* codes, std::byte* row, int count) {
  std::uint64_t bits = 0;
  for (int i = 0; i < count; ++i, bits >>= 16) {
    if (i % 4 == 0) bits = random.next();
    std::memcpy(row + i * Size, codes + (bits & 0xffff) * Size, Size);
  }
}

}  // namespace

void TokenRows::decode(std::int64_t index, std::span<float> out) const {
  decodeRow(values.dtype, values.row(index), out);
  if (!scales) return;
  const float* ofBlock = scales->row<float>(index);
  for (std::size_t i = 0; i < out.size(); ++i) out[i] *= ofBlock[i / Workload::kScaleBlock];
}

TokenSource::TokenSource(const Workload& workload, int ranks)
    : workload_(workload),
      ranks_(ranks),
      router_(workload.routing, workload.experts, workload.topk, workload.seed),
      codes_(normalTable().size() * sizeOf(workload.dtype)) {
  std::vector<float> values(normalTable().begin(), normalTable().end());
  for (float& value : values) value *= workload.isScaled() ? kFp8Spread : kSpread;
  encodeRow(workload.dtype, values, codes_.data());
}

TokenChoices TokenSource::choices(int batch, int rank) const {
  TokenChoices result{Tensor::empty(DType::kInt32, workload_.tokens, workload_.topk),
                      Tensor::empty(DType::kFP32, workload_.tokens, workload_.topk)};
  for (std::int64_t token = 0; token < workload_.tokens; ++token) {
    const Choice choice = choiceOf(number(batch, rank, token));
    std::copy(choice.ids.begin(), choice.ids.end(), result.ids.row<std::int32_t>(token));
    std::copy(choice.weights.begin(), choice.weights.end(), result.weights.row<float>(token));
  }
  return result;
}

TokenRows TokenSource::rows(int batch, int rank) const {
  TokenRows result = emptyRows(workload_.tokens);
  for (std::int64_t token = 0; token < workload_.tokens; ++token) fillRow(number(batch, rank, token), result, token);
  return result;
}

TokenRows TokenSource::emptyRows(std::int64_t count) const {
  TokenRows result{Tensor::empty(workload_.dtype, count, workload_.hidden)};
  if (workload_.isScaled()) result.scales = Tensor::empty(DType::kFP32, count, workload_.scalesPerRow());
  return result;
}

void TokenSource::fillRow(std::uint64_t token, const TokenRows& rows, std::int64_t index) const {
  Random random(workload_.seed, Stream::kRows, token);
  const std::size_t size = sizeOf(workload_.dtype);
  const auto draw = size == 1 ? drawCodes<1> : size == 2 ? drawCodes<2> : drawCodes<4>;
  draw(random, codes_.data(), rows.values.row(index), workload_.hidden);
  if (!rows.scales) return;
  for (float& scale : std::span(rows.scales->row<float>(index), workload_.scalesPerRow())) {
    scale = static_cast<float>(0.5 + random.uniform()) * (kSpread / kFp8Spread);
  }
}

}  // namespace crossdock::tools
