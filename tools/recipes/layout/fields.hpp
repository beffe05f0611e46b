#pragma once

// The quantities of a parallel layout, and how each framework spells them.

#include <array>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "common/document/node.hpp"

namespace crossdock::tools {

/// No size is larger, so a product of three fits in 64 bits.
inline constexpr std::int64_t kMaxParallelSize = 1 << 20;

enum class Dialect : std::uint8_t { kMegatronFlags, kBridge, kNemoRl, kVerl, kVerlSft };
[[nodiscard]] std::string_view nameOf(Dialect dialect);
/// Whether its recipes are commands, whose variables come from the shell.
[[nodiscard]] inline bool isLaunchLine(Dialect dialect) {
  return dialect != Dialect::kBridge && dialect != Dialect::kNemoRl;
}
[[nodiscard]] inline bool isVerl(Dialect dialect) { return dialect == Dialect::kVerl || dialect == Dialect::kVerlSft; }

enum class LayoutField : std::uint8_t {
  kWorld,
  kGpusPerNode,
  kTp,
  kPp,
  kVp,
  kCp,
  kEp,
  kEtp,
  kGbs,
  kMbs,
  kSequenceParallel,
  kDispatcher,
  kRanksPerDomain,
  kFirstStageLayers,
  kLastStageLayers,
  kPipelineLayout,

  kSequenceLength,
  kHidden,
  kExperts,
  kTopk,
  kLayers,
  kHeads,
  kGroups,
  kChosenGroups,

  kDomainSize,
  kNodes,
  kBackend,
  kEnableDeepEp,
  kUseMnnvl,
  kLayersPerVirtualStage,
  kEmbeddingIsLayer,
  kLossIsLayer,
  kQueryGroups,
  kGroupedQueries,
  kPacking,
  kPadding,
  kSamples,  ///< verl counts a batch in prompts, and trains on this many samples of each.
  kDynamicBatch,
  kDenseLayers,
  kPlacedLayers,  ///< How many layers the pipeline layout places.
};
inline constexpr std::size_t kFieldCount = static_cast<std::size_t>(LayoutField::kPlacedLayers) + 1;

enum class FieldType : std::uint8_t {
  kCount,
  kOptionalCount,  ///< Leaving it unset is a choice too, so setting it later is a change.
  kSwitch,
  kWord,
  kStages,  ///< A pipeline layout: its number is of stages, and its text their layers. Optional, as above.
};

enum class FieldRole : std::uint8_t {
  kCluster,  ///< Often left to the launcher, so a recipe may lack it.
  kLayout,
  kShape,
  kInput,  ///< Only serves to derive or check others.
};

/// Spellings are separated by spaces, and the first that a recipe has counts.
struct FieldInfo {
  LayoutField field;
  std::string_view name;   ///< In JSON and on cards.
  std::string_view label;  ///< In messages.
  FieldType type;
  FieldRole role;
  std::string_view flags;
  std::string_view bridgePaths;  ///< Flags are stored under the first of these too.
  std::string_view nemoPaths;    ///< "M." stands for kNemoMegatron.
};

inline constexpr std::string_view kNemoMegatron = "policy.megatron_cfg.";
/// The one dispatcher that NVLink domains matter to. A flex dispatcher is named with its backend.
inline constexpr std::string_view kHybridEp = "flex hybridep";

[[nodiscard]] std::span<const FieldInfo> fields();
/// Those that reports and cards have: all but the inputs.
[[nodiscard]] std::span<const FieldInfo> shownFields();
[[nodiscard]] const FieldInfo& infoOf(LayoutField field);
[[nodiscard]] std::vector<std::string> pathsOf(LayoutField field, Dialect dialect);
/// Where a recipe may set one of the determinism rules' options.
[[nodiscard]] std::vector<std::string> switchPaths(std::string_view option, Dialect dialect);
/// The map of a recipe's environment variables.
[[nodiscard]] std::string variablesPath(Dialect dialect);
/// The options of the determinism rules, and those that they follow.
[[nodiscard]] std::vector<std::string> determinismOptions();
/// Every path that is read from a recipe.
[[nodiscard]] std::vector<std::string> knownPaths(Dialect dialect);

enum class Basis : std::uint8_t {
  kStated,
  kDerived,  ///< It follows from other fields, and changes with them.
  kDefault,  ///< What the framework uses when it is not given.
  kAssumed,  ///< A partial recipe is silent, and whatever it is applied to may differ.
};

struct FieldValue {
  std::int64_t number = 0;  ///< A count, or 1 and 0 for on and off. An optional count that is unset is 0.
  std::string text{};       ///< As shown and compared.
  std::string origin{};
  Basis basis = Basis::kStated;

  [[nodiscard]] static FieldValue count(std::int64_t number, std::string origin, Basis basis = Basis::kStated);
  [[nodiscard]] static FieldValue onOff(bool on, std::string origin, Basis basis = Basis::kStated);
  [[nodiscard]] static FieldValue none(std::string origin);
  /// Reads a node of the field's type, which is not null. Throws kInvalidArgument.
  [[nodiscard]] static FieldValue read(LayoutField field, const Node& node);
};

/// A value for each field that is known.
class ParallelLayout {
 public:
  [[nodiscard]] std::optional<FieldValue>& operator[](LayoutField field) {
    return values_.at(static_cast<std::size_t>(field));
  }
  [[nodiscard]] const std::optional<FieldValue>& operator[](LayoutField field) const {
    return values_.at(static_cast<std::size_t>(field));
  }
  /// 0 if it is unknown.
  [[nodiscard]] std::int64_t number(LayoutField field) const { return (*this)[field] ? (*this)[field]->number : 0; }
  /// Empty if it is unknown.
  [[nodiscard]] std::string text(LayoutField field) const { return (*this)[field] ? (*this)[field]->text : ""; }
  [[nodiscard]] bool has(LayoutField field, Basis basis) const {
    return (*this)[field] && (*this)[field]->basis == basis;
  }
  /// Known, and not merely assumed.
  [[nodiscard]] bool isCertain(LayoutField field) const { return (*this)[field] && !has(field, Basis::kAssumed); }
  /// Null if it is unknown or unset.
  [[nodiscard]] Node node(LayoutField field) const;

  /// Sets a field that is still unknown.
  void fill(LayoutField field, FieldValue value);

  /// Derived ranks per domain are EP, up to this.
  std::int64_t domainCap = 0;
  /// Of Megatron's three flags for virtual stages, those that are given. A saved config may hold what follows from one.
  int waysToInterleave = 0;

 private:
  std::array<std::optional<FieldValue>, kFieldCount> values_;
};

}  // namespace crossdock::tools
