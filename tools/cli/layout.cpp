#include "recipes/layout/layout.hpp"

#include <memory>

#include "recipe_options.hpp"

namespace crossdock::tools::cli {

std::vector<Option> withRecipeOptions(std::vector<Option> first, RecipeFlags& recipe) {
  first.insert(first.end(),
               {{"Recipe", "OVERRIDES", "a.b=value", "Changes to the recipe; +a.b=value adds a key", &recipe.overrides},
                {"Recipe", "--world", "N", "Number of ranks, in place of the recipe's", &recipe.world},
                {"Recipe", "--gpus-per-node", "N", "GPUs in a node, in place of the recipe's", &recipe.gpusPerNode},
                {"Recipe", "--model", "NAME|FILE", "A preset or config.json, for the shape that the recipe leaves out",
                 &recipe.model}});
  return first;
}

Command layoutCommand() {
  const auto flags = std::make_shared<LayoutFlags>();
  return {
      "layout",
      "Resolve a recipe's parallel layout, and check it",
      "A recipe is NeMo-RL's YAML, a config that Megatron-Bridge saved, a launch script of Megatron, slime or verl,\n"
      "or Megatron's flags after --, as in: crossdock layout --world 64 -- --expert-model-parallel-size 8",
      withRecipeOptions({{"Recipe", "FILE", "FILE", "The recipe", &flags->recipe.file},
                         {"Checks", "--hardware", "GPU", "Such as H100 or GB300; sets the size of an NVLink domain",
                          &flags->hardware},
                         {"Checks", "--deterministic", "",
                          "Apply the determinism rules, and print overrides that comply", &flags->deterministic}},
                        flags->recipe),
      publishing(flags, reportLayout),
      {&flags->recipe.megatronFlags}};
}

}  // namespace crossdock::tools::cli
