#include <memory>

#include "recipe_options.hpp"
#include "recipes/card/card.hpp"

namespace crossdock::tools::cli {
namespace {

constexpr const char* kRecipeHelp = "Any recipe that `crossdock layout` reads; or give Megatron's flags after --";

Command recordCommand() {
  const auto flags = std::make_shared<CardRecordFlags>();
  return {"record",
          "Write a card from a recipe and the report of a run that passed",
          "Exits 1, and writes nothing, if the run did not pass or was not of this recipe's shape.",
          withRecipeOptions(
              {{"Card", "--report", "FILE", "What probe, bench or a training run printed with --json", &flags->report,
                true},
               {"Card", "-o,--output", "FILE", "Where the card goes; default: standard output", &flags->output},
               {"Card", "--hardware", "GPU", "What the run used, such as H100", &flags->hardware},
               {"Recipe", "--recipe", "FILE", kRecipeHelp, &flags->recipe.file}},
              flags->recipe),
          publishing(flags, recordCard),
          {&flags->recipe.megatronFlags}};
}

Command checkCommand() {
  const auto flags = std::make_shared<CardCheckFlags>();
  return {
      "check",
      "Compare a card with a recipe as it resolves today",
      "Exits 1 on drift or a broken rule, and 2 if the card is unverified or too little can be compared.",
      withRecipeOptions(
          {{"Card", "CARD", "FILE", "A card of Crossdock's or of Megatron-Bridge's", &flags->card, true},
           {"Card", "--item", "NAME", "The item of a Megatron-Bridge card, such as pretrain", &flags->choice.item},
           {"Card", "--hardware", "GPU", "The item's hardware, such as GB300", &flags->choice.hardware},
           {"Card", "--variant", "NAME", "The item's variant, or the GPUs of a scaling point", &flags->choice.variant},
           {"Recipe", "--recipe", "FILE", kRecipeHelp, &flags->recipe.file}},
          flags->recipe),
      publishing(flags, checkCard),
      {&flags->recipe.megatronFlags}};
}

}  // namespace

Command cardCommand() {
  return {
      "card", "Record what was verified, and find drift from it", "", {}, {}, {}, {recordCommand(), checkCommand()}};
}

}  // namespace crossdock::tools::cli
