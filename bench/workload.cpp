#include "workload.hpp"

#include <algorithm>
#include <bit>
#include <cstring>
#include <numeric>
#include <random>

namespace crossdock::bench {
namespace {

float widen(std::uint16_t code) { return std::bit_cast<float>(std::uint32_t{code} << 16); }

}  // namespace

Workload::Workload(const Shape& shape, std::uint32_t seed, int routings)
    : shape_(shape),
      seed_(seed),
      routings_(routings),
      pool_(static_cast<std::size_t>(shape.ranks) * shape.tokens + shape.hidden) {
  // Any sign, 16 exponents and two significant bits.
  std::mt19937 random(seed);
  for (std::uint16_t& code : pool_) code = 0x3800 | (random() & 0x87C0);
}

Routing Workload::routing(int rank, int index) const {
  std::seed_seq seeds{seed_, static_cast<std::uint32_t>(rank), static_cast<std::uint32_t>(index)};
  std::mt19937 random(seeds);
  std::vector<std::int32_t> deck(shape_.experts);
  std::iota(deck.begin(), deck.end(), 0);

  Routing result;
  for (int token = 0; token < shape_.tokens; ++token) {
    for (int slot = 0; slot < shape_.topk; ++slot) {
      std::swap(deck[slot], deck[slot + random() % (shape_.experts - slot)]);
      result.ids.push_back(deck[slot]);
      result.weights.push_back(static_cast<float>(1 + random() % 4) / 16);
    }
  }
  return result;
}

std::span<const std::uint16_t> Workload::token(int rank, int index) const {
  return std::span(pool_).subspan(static_cast<std::size_t>(rank) * shape_.tokens + index, shape_.hidden);
}

Tensor Workload::tokens(int rank) const {
  Tensor x = Tensor::empty(DType::kBF16, shape_.tokens, shape_.hidden);
  for (int t = 0; t < shape_.tokens; ++t) std::memcpy(x.row(t), token(rank, t).data(), x.rowBytes());
  return x;
}

int Workload::copiesOf(const Routing& routing, int token) const {
  if (shape_.layout == Layout::kExpert) return shape_.topk;
  const auto ids = std::span(routing.ids).subspan(static_cast<std::size_t>(token) * shape_.topk, shape_.topk);
  int copies = 0;
  for (int rank = 0; rank < shape_.ranks; ++rank) {
    copies += std::any_of(ids.begin(), ids.end(), [&](int id) { return shape_.ownerOf(id) == rank; }) ? 1 : 0;
  }
  return copies;
}

std::vector<const std::uint16_t*> Workload::arrivals(int rank, int index) const {
  std::vector<std::vector<const std::uint16_t*>> groups(shape_.experts);
  for (int source = 0; source < shape_.ranks; ++source) {
    const std::vector<std::int32_t> ids = routing(source, index).ids;
    for (std::size_t slot = 0; slot < ids.size(); ++slot) {
      if (shape_.ownerOf(ids[slot]) != rank) continue;
      const std::uint16_t* row = token(source, static_cast<int>(slot / shape_.topk)).data();
      auto& group = groups[shape_.layout == Layout::kExpert ? ids[slot] : 0];
      if (group.empty() || group.back() != row) group.push_back(row);
    }
  }
  std::vector<const std::uint16_t*> rows;
  for (const auto& group : groups) rows.insert(rows.end(), group.begin(), group.end());
  return rows;
}

bool Workload::isCombined(const Tensor& sums, int rank, int index) const {
  const Routing choices = routing(rank, index);
  for (int t = 0; t < shape_.tokens; ++t) {
    const auto weights = std::span(choices.weights).subspan(static_cast<std::size_t>(t) * shape_.topk, shape_.topk);
    const float factor = shape_.layout == Layout::kExpert ? std::accumulate(weights.begin(), weights.end(), 0.0F)
                                                          : static_cast<float>(copiesOf(choices, t));
    const std::span<const std::uint16_t> row = token(rank, t);
    const auto matches = [factor](std::uint16_t in, std::uint16_t out) { return widen(in) * factor == widen(out); };
    if (!std::equal(row.begin(), row.end(), sums.row<std::uint16_t>(t), matches)) return false;
  }
  return true;
}

}  // namespace crossdock::bench
