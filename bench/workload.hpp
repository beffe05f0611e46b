#pragma once

// The tokens and routings that the baselines run on. Any rank can work out any other's, and so check what it received.

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "crossdock/reduction.hpp"
#include "crossdock/tensor.hpp"

namespace crossdock::bench {

struct Shape {
  int ranks = 1;
  int tokens = 128;  ///< Per rank.
  int hidden = 2048;
  int experts = 128;
  int topk = 8;
  Layout layout = Layout::kExpert;

  [[nodiscard]] int localExperts() const { return experts / ranks; }
  [[nodiscard]] int ownerOf(int expert) const { return expert / localExperts(); }
};

/// Up to here, sums of the workload's values are exact in BF16, in any order and however they are nested.
inline constexpr int kLargestTopk = 16;
// A token's number and its expert share a word in MPI's messages.
inline constexpr int kMostTokens = 1 << 20;
inline constexpr int kMostExperts = 1 << 10;

/// One rank's choices in one iteration, [tokens, topk].
struct Routing {
  std::vector<std::int32_t> ids;
  std::vector<float> weights;
};

class Workload {
 public:
  Workload(const Shape& shape, std::uint32_t seed, int routings);

  [[nodiscard]] const Shape& shape() const { return shape_; }
  [[nodiscard]] int routings() const { return routings_; }

  /// Uniform, without repeats within a token.
  [[nodiscard]] Routing routing(int rank, int index) const;
  [[nodiscard]] Tensor tokens(int rank) const;
  /// The BF16 row of one token. No two are alike.
  [[nodiscard]] std::span<const std::uint16_t> token(int rank, int index) const;

  /// How many output rows dispatch makes of one token.
  [[nodiscard]] int copiesOf(const Routing& routing, int token) const;
  /// The tokens that `rank` must receive, in the layout's order.
  [[nodiscard]] std::vector<const std::uint16_t*> arrivals(int rank, int index) const;
  /// Whether `sums` is exactly what identity experts must give back to `rank`.
  [[nodiscard]] bool isCombined(const Tensor& sums, int rank, int index) const;

 private:
  Shape shape_;
  std::uint32_t seed_;
  int routings_;
  std::vector<std::uint16_t> pool_;  // Each token is a window on it.
};

}  // namespace crossdock::bench
