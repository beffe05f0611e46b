#include "measure/bench/bench.hpp"

#include <memory>

#include "command.hpp"

namespace crossdock::tools::cli {

Command benchCommand() {
  const auto flags = std::make_shared<BenchFlags>();
  std::vector<Option> options = workloadOptions(flags->job, flags->workload);
  options.insert(options.end(),
                 {{"Method", "--combine-input", "KIND", "dispatch's result, another ordinary tensor, or heap [result]",
                   &flags->combineInput},
                  {"Method", "--iterations", "N", "Timed round trips [about a second's worth]", &flags->iterations},
                  {"Method", "--warmup", "N", "Untimed round trips before them [a quarter as long]", &flags->warmup}});
  addReportOptions(flags->job, flags->baselines, options);
  return {"bench", "Time dispatch and combine, with identity experts",
          "Without --tokens and --json, it times 8, 128 and 4096 tokens.\n" + workloadFooter(), options,
          [flags](bool json, const Publish& publish) {
            flags->sweep = !json;
            return runBench(*flags, publish);
          }};
}

}  // namespace crossdock::tools::cli
