#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "crossdock/placement.hpp"
#include "measure/workload/workload.hpp"

namespace crossdock::tools {

/// What the stand-in experts do to a row. Combine applies the weights unless the experts have; in the rank layout it
/// never does.
enum class StandIn : std::uint8_t {
  kIdentity,   ///< Nothing.
  kScaling,    ///< Expert e of E multiplies it by (e + 1) / E. Expert layout only.
  kWeighting,  ///< By that and by the weight. In the rank layout, by the sum of these over the rank's experts.
};

[[nodiscard]] inline float gainOf(int expert, int experts) {
  return static_cast<float>(expert + 1) / static_cast<float>(experts);
}

/// Works out a token's round trip on its own rank, as crossdock/reduction.hpp defines it.
class Reference {
 public:
  Reference(const Workload& workload, StandIn standIn, Placement placement, std::vector<int> nodeOfRank);

  /// The exact values that combine must return for the token `x`.
  [[nodiscard]] std::vector<float> combined(std::span<const float> x, const Choice& choice) const;

 private:
  /// A row that an expert, or in the rank layout a rank, makes of the token.
  struct Term {
    int rank;
    float gain;
    float weight;
  };

  [[nodiscard]] std::vector<Term> termsOf(const Choice& choice) const;
  /// Adds up `terms`, which are sorted by node and rank, through `levels` levels of groups.
  [[nodiscard]] std::vector<float> sum(std::span<const float> x, std::span<const Term> terms, int levels) const;

  Workload workload_;
  StandIn standIn_;
  Placement placement_;
  std::vector<int> nodeOfRank_;
};

}  // namespace crossdock::tools
