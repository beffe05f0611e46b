#include <memory>

#include "command.hpp"
#include "measure/balance/command.hpp"

namespace crossdock::tools::cli {

Command balanceCommand() {
  const auto flags = std::make_shared<BalanceFlags>();
  return {"balance",
          "Place experts so that recorded loads fall evenly on the ranks",
          "Each layer of the file gets a placement of its own. Try one with: crossdock bench --placement FILE",
          {{"Loads", "FILE", "FILE",
            "CSV loads or a trace, as for --routing; a probe's JSON report; or SGLang's counts", &flags->file, true},
           {"Loads", "--layer", "LAYER", "Use only this layer [each by itself]", &flags->rows.layer},
           {"Loads", "--domain", "NAME", "Use only this domain [all, added up]", &flags->rows.domain},
           {"Loads", "--experts", "N", "Experts in a layer [as many as the file names]", &flags->experts},
           {"Placement", "--ranks", "N", "The ranks that share the experts [a report's]", &flags->ranks},
           {"Placement", "--max-experts-per-rank", "N|any",
            "Let ranks own different numbers of experts [equal numbers]", &flags->maxExpertsPerRank},
           {"Placement", "-o,--output", "FILE", "Where the placement goes", &flags->output}},
          publishing(flags, runBalance)};
}

}  // namespace crossdock::tools::cli
