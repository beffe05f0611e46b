#pragma once

// What a verification card says was verified.

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "common/input/environment.hpp"
#include "common/input/settings.hpp"
#include "recipes/layout/fields.hpp"

namespace crossdock::tools {

inline constexpr std::string_view kCardFormat = "crossdock-card";
/// Fields may be added under the same version. A release opens the cards of all earlier ones.
inline constexpr int kCardVersion = 1;

struct Card {
  std::string subject{};  ///< The part of the file that was read, if it has several.
  std::string status = "verified";
  std::string date{};
  std::string run{};        ///< What ran, in words, if the card says.
  std::string shortfall{};  ///< Why that run does not verify the hardware.
  Flag hardware{};          ///< For one of Crossdock's cards, the GPU on which the recipe's layout has to be valid.
  ParallelLayout layout{};  ///< Only what the card states.
  /// The recipe's variables, as recordableVariables() gives them. Megatron-Bridge's cards have none.
  std::optional<Environment> variables{};
  std::vector<std::string> notes{};
};

/// Megatron-Bridge's cards hold many runs. Whatever is left out must leave only one, or only one that is verified.
struct CardChoice {
  Flag item{}, hardware{}, variant{};
  std::int64_t world = 0;  ///< Chooses among the points of a scaling run.
};

[[nodiscard]] bool isCrossdockCard(const Node& root);

/// Why the run in a card's `verification` is no evidence for a cluster of `hardware`; empty if it is.
[[nodiscard]] std::string shortfallOf(const Node& verification, std::string_view hardware);

/// Reads a card of either kind. Throws kInvalidArgument.
[[nodiscard]] Card readCard(const std::string& path, const CardChoice& choice);

}  // namespace crossdock::tools
