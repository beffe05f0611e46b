#include <memory>

#include "command.hpp"
#include "inspect/compare/compare.hpp"

namespace crossdock::tools::cli {

Command compareCommand() {
  const auto flags = std::make_shared<CompareFlags>();
  return {
      "compare",
      "Check whether two runs logged the same values, bit for bit",
      "A log is JSON Lines, CSV, Megatron's text log or golden values, or NeMo-RL's metrics.\n"
      "Keys about time, speed and memory are left out, and listed.",
      {{"Logs", "A", "FILE", "One run's log", &flags->a, true},
       {"Logs", "B", "FILE", "The other's", &flags->b, true},
       {"Keys", "--step", "KEY", "The key that holds the step; default: step, iteration or the like", &flags->stepKey},
       {"Keys", "--ignore", "PATTERN", "Leave out these keys too, such as 'run_*'; may be repeated",
        &flags->keys.ignore},
       {"Keys", "--keep", "PATTERN", "Compare these keys after all; may be repeated", &flags->keys.keep}},
      publishing(flags, runCompare)};
}

}  // namespace crossdock::tools::cli
