#include "recipes/layout/rules.hpp"

#include <fmt/core.h>

#include <algorithm>

#include "common/text.hpp"

namespace crossdock::tools {
namespace {

using enum LayoutField;
using S = const Sizes&;

/// An NVLink domain that is larger is a rack, where HybridEP puts all of EP into one unless it is told otherwise.
constexpr std::int64_t kLargestBoard = 8;

std::int64_t quotient(std::int64_t dividend, std::int64_t divisor) {
  return divisor > 0 && dividend % divisor == 0 ? dividend / divisor : 0;
}

bool always(S /*sizes*/) { return true; }

std::int64_t denseGrid(S s) { return s[kTp] * s[kPp] * s[kCp]; }
std::int64_t expertGrid(S s) { return s[kEtp] * s[kEp] * s[kPp]; }

/// The stages that share layers evenly: all but a first and a last whose sizes are given.
struct EvenStages {
  std::int64_t stages;
  std::int64_t layers;

  explicit EvenStages(S s)
      : stages(s[kPp] - int{s[kFirstStageLayers] > 0} - int{s[kLastStageLayers] > 0}),
        layers(s[kLayers] + s[kEmbeddingIsLayer] + s[kLossIsLayer] - s[kFirstStageLayers] - s[kLastStageLayers]) {}

  [[nodiscard]] bool fit() const { return stages == 0 ? layers == 0 : quotient(layers, stages) > 0; }
  [[nodiscard]] std::int64_t each() const { return quotient(layers, stages); }
};

std::string explainLayers(S s) {
  const EvenStages even(s);
  if (even.stages == s[kPp]) {
    return fmt::format("{} layers are not a multiple of PP {}; change PP, or give the first and last stages' layers",
                       even.layers, s[kPp]);
  }
  if (even.stages <= 0) {
    return fmt::format("the first and last stages' layers are not the model's {}, and PP {} has no other stage",
                       s[kLayers], s[kPp]);
  }
  return fmt::format(
      "the first and last stages leave {} layers for the other {} of PP {}, which cannot share them evenly",
      even.layers, even.stages, s[kPp]);
}

bool hasUnevenStages(S s) { return s[kFirstStageLayers] + s[kLastStageLayers] > 0; }

/// How many of the ways to share out layers are used.
int waysToSplit(S s) {
  return int{s[kPipelineLayout] > 0} + int{hasUnevenStages(s)} + int{s[kEmbeddingIsLayer] + s[kLossIsLayer] > 0};
}

/// What NeMo-RL must pad each sequence of a pack to a multiple of.
std::int64_t alignment(S s) { return (s[kCp] > 1 ? 2 * s[kCp] : 1) * (s[kSequenceParallel] != 0 ? s[kTp] : 1); }

bool virtualStagesFit(S s) {
  const EvenStages even(s);
  const std::int64_t divisor = s[kVp] > 1 ? s[kVp] : s[kLayersPerVirtualStage];
  return even.each() % divisor == 0 && s[kFirstStageLayers] % divisor == 0 && s[kLastStageLayers] % divisor == 0;
}

std::string explainVirtualStages(S s) {
  std::vector<std::string> counts;
  for (const std::int64_t layers : {s[kFirstStageLayers], EvenStages(s).each(), s[kLastStageLayers]}) {
    if (layers > 0) counts.push_back(std::to_string(layers));
  }
  return fmt::format(
      "the layers of a stage ({}) are not a multiple of {}", joined(counts, ", "),
      s[kVp] > 1 ? fmt::format("VP {}", s[kVp]) : fmt::format("the {} of a virtual stage", s[kLayersPerVirtualStage]));
}

std::vector<LayoutRule> gridRules() {
  return {
      {"dense_grid",
       {kWorld},
       {kTp, kPp, kCp, kWorld},
       always,
       [](S s) { return s.dp() > 0; },
       [](S s) {
         return fmt::format("world {} is not a multiple of TP x PP x CP = {} x {} x {} = {}", s[kWorld], s[kTp], s[kPp],
                            s[kCp], denseGrid(s));
       }},
      {"expert_grid",
       {kWorld},
       {kEp, kEtp, kPp, kTp, kWorld},
       always,
       [](S s) { return s.expertDp() > 0; },
       [](S s) {
         return fmt::format("world {} is not a multiple of ETP x EP x PP = {} x {} x {} = {}", s[kWorld], s[kEtp],
                            s[kEp], s[kPp], expertGrid(s));
       }},
      {"batch",
       {kWorld, kGbs, kMbs},
       {kMbs, kGbs, kTp, kPp, kCp, kWorld},
       [](S s) { return s[kWorld] == 0 || s.dp() > 0; },
       [](S s) { return s.accumulationSteps() > 0; },
       [](S s) {
         return fmt::format("GBS {} is not a multiple of MBS x DP = {} x {} = {}", s[kGbs], s[kMbs], s.dp(),
                            s[kMbs] * s.dp());
       }},
      {"domain",
       {kRanksPerDomain},
       {kRanksPerDomain, kEp, kEtp},
       [](S s) { return s[kRanksPerDomain] > 0 ? s.usesDomains : s.isHybridEp; },
       [](S s) { return s[kEp] * s[kEtp] % s[kRanksPerDomain] == 0; },
       [](S s) {
         return fmt::format("the dispatch group, EP x ETP = {} x {} = {}, is not a multiple of the {} ranks per domain",
                            s[kEp], s[kEtp], s[kEp] * s[kEtp], s[kRanksPerDomain]);
       }},
      {"domain_size",
       {kDomainSize},
       {kRanksPerDomain, kEp},
       [](S s) {
         if (s[kRanksPerDomain] > 0) return s.usesDomains;
         return s.isHybridEp && (s[kDomainSize] == 0 || s[kDomainSize] > kLargestBoard);
       },
       [](S s) { return s[s[kRanksPerDomain] > 0 ? kRanksPerDomain : kEp] <= s[kDomainSize]; },
       [](S s) {
         if (s[kRanksPerDomain] == 0) {
           return fmt::format("EP {} does not fit an NVLink domain of {}, and no ranks per domain are set", s[kEp],
                              s[kDomainSize]);
         }
         return fmt::format("{} ranks per domain do not fit an NVLink domain of {}", s[kRanksPerDomain],
                            s[kDomainSize]);
       }},
  };
}

std::vector<LayoutRule> modelRules() {
  return {
      {"experts",
       {kExperts},
       {kEp},
       [](S s) { return s[kEp] > 1; },
       [](S s) { return s[kExperts] % s[kEp] == 0; },
       [](S s) { return fmt::format("{} experts are not a multiple of EP {}", s[kExperts], s[kEp]); }},
      {"topk",
       {},
       {},
       [](S s) { return s[kExperts] > 0 && s[kTopk] > 0; },
       [](S s) { return s[kTopk] <= s[kExperts]; },
       [](S s) { return fmt::format("top-k {} is more than the {} experts", s[kTopk], s[kExperts]); }},
      {"expert_groups",
       {kExperts},
       {},
       [](S s) { return s[kGroups] > 0; },
       [](S s) { return s[kExperts] % s[kGroups] == 0; },
       [](S s) { return fmt::format("{} experts are not a multiple of the {} groups", s[kExperts], s[kGroups]); }},
      {"chosen_groups",
       {kGroups},
       {},
       [](S s) { return s[kChosenGroups] > 0; },
       [](S s) {
         return s[kChosenGroups] <= s[kGroups] &&
                (s[kExperts] == 0 || s[kTopk] * s[kGroups] <= s[kExperts] * s[kChosenGroups]);
       },
       [](S s) {
         return s[kChosenGroups] > s[kGroups]
                    ? fmt::format("{} groups cannot be chosen from {}", s[kChosenGroups], s[kGroups])
                    : fmt::format("{} of {} groups hold fewer experts than top-k {}", s[kChosenGroups], s[kGroups],
                                  s[kTopk]);
       }},
      {"heads",
       {kHeads},
       {kTp},
       [](S s) { return s[kTp] > 1; },
       [](S s) { return s[kHeads] % s[kTp] == 0; },
       [](S s) { return fmt::format("{} attention heads are not a multiple of TP {}", s[kHeads], s[kTp]); }},
      {"query_groups",
       {},
       {kTp},
       [](S s) { return s[kQueryGroups] > 0; },
       [](S s) {
         return s[kHeads] % s[kQueryGroups] == 0 && (s[kQueryGroups] % s[kTp] == 0 || s[kTp] % s[kQueryGroups] == 0);
       },
       [](S s) {
         return s[kHeads] % s[kQueryGroups] != 0
                    ? fmt::format("{} attention heads are not a multiple of the {} query groups", s[kHeads],
                                  s[kQueryGroups])
                    : fmt::format("{} query groups are neither a multiple nor a divisor of TP {}", s[kQueryGroups],
                                  s[kTp]);
       }},
      {"deepep",
       {},
       {},
       [](S s) { return s[kEnableDeepEp] != 0; },
       [](S s) { return s.mayBeDeepEp; },
       [](S) { return std::string("moe_enable_deepep needs the flex dispatcher, with no other backend than deepep"); }},
      {"packing",
       {},
       {kCp},
       [](S s) { return s[kCp] > 1 && (s[kPacking] != 0 || s.refusesPacking); },
       [](S s) { return s[kPacking] != 0; },
       [](S s) { return fmt::format("NeMo-RL needs policy.sequence_packing.enabled=true for CP {}", s[kCp]); }},
      {"padding",
       {},
       {kCp, kTp},
       [](S s) { return s[kPacking] != 0 && s[kPadding] > 0; },
       [](S s) { return s[kPadding] % alignment(s) == 0; },
       [](S s) {
         return fmt::format("policy.make_sequence_length_divisible_by is {}; CP {} and TP {} need a multiple of {}",
                            s[kPadding], s[kCp], s[kTp], alignment(s));
       }},
      {"sequence",
       {kSequenceLength},
       {kCp},
       [](S s) { return s[kCp] > 1; },
       [](S s) { return s[kSequenceLength] % (2 * s[kCp]) == 0; },
       [](S s) {
         return fmt::format("sequence length {} is not a multiple of 2 x CP = {}", s[kSequenceLength], 2 * s[kCp]);
       }},
      {"sequence_parallel",
       {},
       {kSequenceParallel, kTp},
       [](S s) { return s[kTp] > 1 && s.mayNeedSequenceParallel; },
       [](S s) { return s[kSequenceParallel] != 0; },
       [](S s) { return fmt::format("training experts with TP {} needs sequence parallelism, which is off", s[kTp]); }},
  };
}

std::vector<LayoutRule> pipelineRules() {
  return {
      {"pipeline_options",
       {},
       {},
       [](S s) { return waysToSplit(s) + s.waysToInterleave > 0; },
       [](S s) {
         return waysToSplit(s) <= 1 && s.waysToInterleave <= 1 &&
                !(hasUnevenStages(s) && s[kLayersPerVirtualStage] > 0);
       },
       [](S s) {
         return std::string(
             waysToSplit(s) > 1 ? "give only one of a pipeline layout, the first and last stages' layers, "
                                  "and the embedding and loss as layers"
             : s.waysToInterleave > 1
                 ? "give only one of a pipeline layout, VP, and the layers per virtual stage"
                 : "with the first or last stage's layers, give VP instead of the layers per virtual stage");
       }},
      {"layers",
       {kLayers},
       {kPp},
       [](S s) { return (s[kPp] > 1 || hasUnevenStages(s)) && s[kPipelineLayout] == 0; },
       [](S s) { return EvenStages(s).fit(); },
       explainLayers},
      {"virtual_pipeline",
       {},
       {kVp, kPp},
       [](S s) {
         return s[kVp] > 1 || s[kPipelineLayout] > 1 ||
                (s[kLayersPerVirtualStage] > 0 && EvenStages(s).layers > s[kLayersPerVirtualStage]);
       },
       [](S s) { return s[kPp] > 1; },
       [](S) { return std::string("virtual stages need PP above 1"); }},
      {"virtual_stages",
       {kLayers},
       {kVp, kPp},
       [](S s) { return (s[kVp] > 1 || s[kLayersPerVirtualStage] > 0) && s[kPipelineLayout] == 0; },
       virtualStagesFit,
       explainVirtualStages},
      {"pipeline_stages",
       {},
       {kPp, kVp},
       [](S s) { return s[kPipelineLayout] > 0; },
       [](S s) { return s[kVp] > 0 ? s[kPipelineLayout] == s[kPp] * s[kVp] : s[kPipelineLayout] % s[kPp] == 0; },
       [](S s) {
         return fmt::format("the pipeline layout's {} stages are not {}", s[kPipelineLayout],
                            s[kVp] > 0 ? fmt::format("PP x VP = {} x {}", s[kPp], s[kVp])
                                       : fmt::format("a multiple of PP {}", s[kPp]));
       }},
      {"pipeline_layers",
       {kLayers},
       {},
       [](S s) { return s[kPipelineLayout] > 0; },
       [](S s) { return s[kPlacedLayers] == s[kLayers]; },
       [](S s) { return fmt::format("the pipeline layout places {} layers of {}", s[kPlacedLayers], s[kLayers]); }},
  };
}

}  // namespace

Sizes::Sizes(const ParallelLayout& layout)
    : etpFollowsTp_(!layout.has(kEtp, Basis::kStated)),
      domainCap_(layout.has(kRanksPerDomain, Basis::kDerived) ? layout.domainCap : 0) {
  for (const FieldInfo& info : fields()) numbers_[static_cast<std::size_t>(info.field)] = layout.number(info.field);
  // A VP that is not stated fits whatever the stages are.
  if (!layout.has(kVp, Basis::kStated)) set(kVp, 0);
  // A few flags without --num-experts are only part of a launch line, and prove nothing by what they lack.
  mayNeedSequenceParallel = layout[kExperts] ? layout.isCertain(kSequenceParallel)
                                             : layout.number(kEp) > 1 && layout.has(kSequenceParallel, Basis::kStated);
  mayBeDeepEp = !layout.isCertain(kDispatcher) || layout.text(kDispatcher) == "flex deepep";
  refusesPacking = layout[kPacking] && layout.number(kPacking) == 0;
  waysToInterleave = layout.waysToInterleave;
  isHybridEp = layout.text(kDispatcher) == kHybridEp;
  usesDomains = isHybridEp || !layout.has(kDispatcher, Basis::kStated);
}

void Sizes::set(LayoutField field, std::int64_t number) {
  const auto slot = [&](LayoutField which) -> std::int64_t& { return numbers_[static_cast<std::size_t>(which)]; };
  slot(field) = number;
  if (field == kEtp) etpFollowsTp_ = false;
  if (field == kRanksPerDomain) domainCap_ = 0;
  if (etpFollowsTp_) slot(kEtp) = slot(kTp);
  if (domainCap_ > 0) slot(kRanksPerDomain) = std::min(slot(kEp), domainCap_);
}

std::int64_t Sizes::dp() const { return quotient((*this)[kWorld], denseGrid(*this)); }
std::int64_t Sizes::expertDp() const { return quotient((*this)[kWorld], expertGrid(*this)); }
std::int64_t Sizes::accumulationSteps() const { return quotient((*this)[kGbs], (*this)[kMbs] * dp()); }

bool LayoutRule::isBrokenBy(const Sizes& sizes) const {
  return applies(sizes) && std::ranges::none_of(needs, [&](LayoutField field) { return sizes[field] == 0; }) &&
         !holds(sizes);
}

std::span<const LayoutRule> layoutRules() {
  static const std::vector<LayoutRule> rules = [] {
    std::vector<LayoutRule> all;
    for (const auto& some : {gridRules(), modelRules(), pipelineRules()})
      all.insert(all.end(), some.begin(), some.end());
    return all;
  }();
  return rules;
}

LayoutCheck checkLayout(const Sizes& sizes) {
  LayoutCheck check;
  for (const LayoutRule& rule : layoutRules()) {
    if (!rule.applies(sizes)) continue;
    std::vector<std::string> missing;
    for (const LayoutField field : rule.needs) {
      if (sizes[field] == 0) missing.emplace_back(infoOf(field).label);
    }
    if (!missing.empty()) {
      check.skipped.push_back({std::string(rule.name), "needs " + joined(missing, ", ")});
    } else if (rule.holds(sizes)) {
      check.passed.emplace_back(rule.name);
    } else {
      check.broken.push_back({std::string(rule.name), rule.explain(sizes)});
    }
  }
  return check;
}

}  // namespace crossdock::tools
