#pragma once

// A ready-made dispatch, experts and combine, each checked against the reference.

#include <cstdint>
#include <vector>

#include "support/host_exchange.hpp"
#include "support/reference.hpp"

namespace crossdock::test {

struct Shape {
  std::vector<int> tokens;  ///< Per rank.
  std::int64_t hidden = 128;
  int experts = 4;
  int topk = 2;
  DType dtype = DType::kBF16;
};

/// Every rank's input. All ranks build the same one.
struct Batch {
  PerRank x;
  PerRank ids;
  PerRank weights{};  ///< May be empty.

  /// With g the token's number across all ranks, x[g, h] = 1 + (g + h) % 7, and slot k names (g + 3k) % experts.
  [[nodiscard]] static Batch plain(const Shape& shape);
  /// Like plain(), but every token has these ids.
  [[nodiscard]] static Batch routed(const Shape& shape, const std::vector<std::int64_t>& ids);
  /// With weights, repeated ids and -1s.
  [[nodiscard]] static Batch random(const Shape& shape, std::uint64_t seed);
};

/// Expert e multiplies its rows by 1 + e % 4. Wrong results are GoogleTest failures; the library's errors pass through.
class RoundTrip {
 public:
  /// Takes the ranks, nodes and placement that `exchange` has now. `options.capacity` is taken to hold for all ranks.
  RoundTrip(HostExchange& exchange, Batch batch, DispatchOptions options = {});

  /// All three steps.
  Tensor run(const Reduction& reduction = Reduction::exact());

  Dispatched dispatch();
  [[nodiscard]] HostPending<Dispatched> dispatchAsync();
  void check(const Dispatched& got) const;
  /// What this rank's experts return, in ordinary memory. In the rank layout it is weighted and summed already.
  [[nodiscard]] const Tensor& expertRows() const { return expertRows_[rank_]; }
  /// The same in the heap.
  [[nodiscard]] Tensor expertRowsInHeap(const Route& route);
  /// The reduction and, in the expert layout, the batch's weights.
  [[nodiscard]] CombineOptions combineOptions(const Reduction& reduction = Reduction::exact()) const;
  Combined combine(const Route& route, const Reduction& reduction = Reduction::exact());
  /// The experts of `got.maskedRanks` are expected to be missing.
  void check(const Combined& got, const Reduction& reduction = Reduction::exact()) const;

  [[nodiscard]] const Tensor& x() const { return batch_.x[rank_]; }
  [[nodiscard]] const Tensor& ids() const { return batch_.ids[rank_]; }
  [[nodiscard]] const Batch& batch() const { return batch_; }
  [[nodiscard]] const DispatchOptions& options() const { return options_; }
  [[nodiscard]] const Reference& reference() const { return reference_; }

 private:
  [[nodiscard]] Tensor runExperts(int rank) const;

  HostExchange& exchange_;
  int rank_;
  Batch batch_;
  DispatchOptions options_;
  Reference reference_;
  PerRank expertRows_;
};

/// One small checked round trip in each layout, with random tokens.
void expectUsable(HostExchange& exchange, std::uint64_t seed = 1);

}  // namespace crossdock::test
