#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "crossdock/tensor.hpp"
#include "measure/workload/workload.hpp"

namespace crossdock::tools {

/// One rank's rows for one call.
struct TokenRows {
  Tensor values;
  std::optional<Tensor> scales{};

  /// What row `index` stands for: its values times their scales.
  void decode(std::int64_t index, std::span<float> out) const;
};

/// One rank's routing for one call: [tokens, topk] each.
struct TokenChoices {
  Tensor ids;
  Tensor weights;
};

/// An endless stream of tokens, dealt to the ranks in turn. A token depends only on the workload and its number, so
/// any rank can redo it, and a batch holds the same tokens however many ranks share it.
class TokenSource {
 public:
  TokenSource(const Workload& workload, int ranks);

  [[nodiscard]] std::uint64_t number(int batch, int rank, std::int64_t token) const {
    return static_cast<std::uint64_t>(batch * workload_.tokens + token) * ranks_ + rank;
  }

  [[nodiscard]] Choice choiceOf(std::uint64_t token) const { return router_.choose(token); }
  [[nodiscard]] TokenChoices choices(int batch, int rank) const;

  /// Values are drawn from N(0, 1) / 8.
  [[nodiscard]] TokenRows rows(int batch, int rank) const;
  [[nodiscard]] TokenRows emptyRows(std::int64_t count) const;
  void fillRow(std::uint64_t token, const TokenRows& rows, std::int64_t index) const;

 private:
  Workload workload_;
  int ranks_;
  Router router_;
  std::vector<std::byte> codes_;  ///< normalTable(), scaled and encoded.
};

}  // namespace crossdock::tools
