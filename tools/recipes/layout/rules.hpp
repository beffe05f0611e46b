#pragma once

// The rules that a layout must keep, as pure functions of its sizes.

#include <array>
#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include <map>
#include "recipes/layout/fields.hpp"

namespace crossdock::tools {

/// A layout's numbers alone, cheap to copy and change. An unknown size is 0.
class Sizes {
 public:
  Sizes() = default;
  explicit Sizes(const ParallelLayout& layout);

  [[nodiscard]] std::int64_t operator[](LayoutField field) const { return numbers_[static_cast<std::size_t>(field)]; }
  /// Also changes what follows the field.
  void set(LayoutField field, std::int64_t number);

  /// These are 0 if they are unknown or not whole.
  [[nodiscard]] std::int64_t dp() const;
  [[nodiscard]] std::int64_t expertDp() const;
  [[nodiscard]] std::int64_t accumulationSteps() const;

  /// Whether experts are known to be trained without sequence parallelism, were TP above 1.
  bool mayNeedSequenceParallel = false;
  bool usesDomains = true;  ///< Also if the dispatcher is not stated.
  bool isHybridEp = false;
  bool mayBeDeepEp = true;
  bool refusesPacking = false;
  int waysToInterleave = 0;

 private:
  std::array<std::int64_t, kFieldCount> numbers_{};
  bool etpFollowsTp_ = false;
  std::int64_t domainCap_ = 0;
};

struct LayoutRule {
  std::string_view name;
  /// The rule is skipped unless these are known.
  std::vector<LayoutField> needs;
  /// Changing one of these may mend it.
  std::vector<LayoutField> remedies;
  /// Whether there is anything to check.
  bool (*applies)(const Sizes&);
  bool (*holds)(const Sizes&);
  std::string (*explain)(const Sizes&);

  [[nodiscard]] bool isBrokenBy(const Sizes& sizes) const;
};

[[nodiscard]] std::span<const LayoutRule> layoutRules();

struct RuleOutcome {
  std::string rule;
  std::string message;
};

struct LayoutCheck {
  std::vector<std::string> passed;
  std::vector<RuleOutcome> broken;
  std::vector<RuleOutcome> skipped;  ///< The message says what the rule needs.
};

[[nodiscard]] LayoutCheck checkLayout(const Sizes& sizes);

using LayoutChanges = std::map<LayoutField, std::int64_t>;

/// Up to six ways to make `sizes` keep every rule, all with the fewest changes that were found to do so. Those that
/// keep the world size and the global batch come first, and then those that change their sizes least. The model's
/// shape is never changed. Empty if the layout is valid, or nothing near it is.
[[nodiscard]] std::vector<LayoutChanges> nearestLayouts(const Sizes& sizes);

}  // namespace crossdock::tools
