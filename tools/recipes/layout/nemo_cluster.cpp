#include "recipes/layout/resolve.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <set>

namespace crossdock::tools {
namespace {

using enum LayoutField;

bool isOn(const Recipe& recipe, const std::string& path, bool otherwise = false) {
  const Node* node = recipe.valueAt(path);
  return node == nullptr ? otherwise : node->boolean();
}

void leaveOut(ParallelLayout& layout, LayoutField field, const Node& taken, std::string_view whose) {
  if (taken.integer(1, kMaxParallelSize) >= layout.number(field)) {
    taken.reject(fmt::format("with {} {} {}, none of the {} is left for training", whose, taken.text(),
                             infoOf(field).label, layout.number(field)));
  }
  layout[field] = FieldValue::count(layout.number(field) - taken.integer(1, kMaxParallelSize),
                                    fmt::format("{}, less {}", layout[field]->origin, whose));
}

/// Whole nodes, or GPUs if there is only one.
void leaveOutShare(ParallelLayout& layout, const Recipe& recipe, const std::string& resources, std::string_view whose) {
  const LayoutField split = layout.number(kNodes) == 1 ? kGpusPerNode : kNodes;
  const std::string path = resources + (split == kNodes ? ".num_nodes" : ".gpus_per_node");
  const Node* taken = recipe.valueAt(path);
  if (taken == nullptr) recipe.config.reject(fmt::format("{} GPUs are its own, so {} must be set", whose, path));
  leaveOut(layout, split, *taken, whose);
}

/// Any dataset may name the environment.
bool usesRewardModel(const Node& data) {
  return (data.key() == "env_name" && data.text() == "reward_model") ||
         std::ranges::any_of(data.children(), usesRewardModel);
}

void leaveOutTeachers(ParallelLayout& layout, const Recipe& recipe) {
  const std::string section = "on_policy_distillation.";
  const std::string apart = section + "non_colocated_teachers.";
  const Node* teachers = recipe.valueAt(section + "teacher_model_by_agent_name");
  if (teachers == nullptr || !isOn(recipe, section + "enabled") || !isOn(recipe, apart + "enabled")) return;
  const bool shares = isOn(recipe, section + "deduplicate_shared_teacher_checkpoints", true);
  std::set<std::string> checkpoints;
  for (const Node& teacher : teachers->entries()) {
    if (!checkpoints.insert(teacher.scalar()).second && shares) continue;
    const Node* nodes = recipe.valueAt(apart + "teacher_overrides." + teacher.key() + ".num_nodes");
    if (nodes == nullptr) nodes = recipe.valueAt(apart + "default_teacher_cfg.num_nodes");
    if (nodes == nullptr)
      teacher.reject(fmt::format("teachers have nodes of their own; set {}default_teacher_cfg.num_nodes", apart));
    leaveOut(layout, kNodes, *nodes, "a teacher's");
  }
}

}  // namespace

void leaveOutOtherModels(ParallelLayout& layout, const Recipe& recipe) {
  if (!layout[kNodes] || !layout[kGpusPerNode]) return;
  if (const Node* data = recipe.valueAt("data"); data != nullptr && usesRewardModel(*data)) {
    leaveOutShare(layout, recipe, "env.reward_model.resources", "the reward model's");
  }
  leaveOutTeachers(layout, recipe);
  if (!isOn(recipe, "policy.generation.colocated.enabled", true)) {
    leaveOutShare(layout, recipe, "policy.generation.colocated.resources", "generation's");
  }
}

}  // namespace crossdock::tools
