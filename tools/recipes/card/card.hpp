#pragma once

// What a verification card says was verified.

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "common/input/environment.hpp"
#include "common/input/settings.hpp"
#include "common/report.hpp"
#include "recipes/layout/fields.hpp"
#include "recipes/layout/recipe.hpp"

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

/// One run of a Megatron-Bridge card. Its layout is taken from its command, then from its features, and then from
/// the prose of its expected result. Throws kInvalidArgument.
[[nodiscard]] Card readBridgeCard(const Node& root, const CardChoice& choice);

/// Fills the fields that `layout` lacks from words such as "TP1/PP4/EP64", "PP=1", "GBS/MBS 2048/1", "SP off",
/// "sequence length 4096", "1,024 H100 GPUs" and "HybridEP". A size in a chain joined by slashes outranks one that
/// stands alone. A field whose mentions still disagree stays unknown, with a note. DP is never read, since cards mean
/// now the dense and now the expert DP by it.
void addFromProse(ParallelLayout& layout, const Node& prose, std::vector<std::string>& notes);

/// Whether text could be a path, a URL, an address, or the name of this or any other host.
[[nodiscard]] bool mayIdentifySite(std::string_view text);

/// The variables of the transports, CUDA, PyTorch and the determinism rules, less those whose name or value may be a
/// secret or identify a site.
[[nodiscard]] Environment recordableVariables(const Environment& environment);

struct CardRecordFlags {
  RecipeFlags recipe{};
  Flag report{}, output{}, hardware{};
};

struct CardCheckFlags {
  Flag card{};
  CardChoice choice{};
  RecipeFlags recipe{};
};

/// `crossdock card record`. Without an output file, the report's text is the card. Throws kInvalidArgument.
[[nodiscard]] Report recordCard(const CardRecordFlags& flags);
/// `crossdock card check`, which changes no file. Throws kInvalidArgument.
[[nodiscard]] Report checkCard(const CardCheckFlags& flags);

}  // namespace crossdock::tools
