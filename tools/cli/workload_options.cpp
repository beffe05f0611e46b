#include "command.hpp"
#include "common/model/model.hpp"

namespace crossdock::tools::cli {

std::vector<Option> workloadOptions(JobFlags& job, WorkloadFlags& workload) {
  constexpr const char* kWho = "Who (by default the launcher's job, or else two local ranks)";
  return {
      {kWho, "--ranks", "N", "Start N local ranks", &job.ranks},
      {kWho, "--nodes", "N,N,...", "Start local ranks that act as nodes of these sizes, on loopback", &job.nodes},
      {"What", "--model", "NAME|PATH", "A preset, a config.json, or a folder with one", &workload.model},
      {"What", "--hidden", "N", "Values per token [model, EP_HIDDEN, 2048]", &workload.hidden},
      {"What", "--experts", "N", "Experts on all ranks together [model, EP_EXPERTS, 128]", &workload.experts},
      {"What", "--topk", "N", "Experts per token [model, EP_TOPK, 8]", &workload.topk},
      {"What", "--tokens", "N", "Tokens per rank [EP_TOKENS, 128]", &workload.tokens},
      {"What", "--routing", "KIND|FILE", "uniform, skewed, or a CSV trace or loads [uniform]", &workload.routing},
      {"What", "--placement", "FILE", "From `crossdock balance` [consecutive blocks]", &workload.placement},
      {"What", "--layer", "LAYER", "Use only this layer of the routing and placement files", &workload.rows.layer},
      {"What", "--domain", "NAME", "Use only this domain of the routing file", &workload.rows.domain},
      {"What", "--dtype", "TYPE", "bf16, fp16, fp32, or fp8 out and bf16 back [bf16]", &workload.dtype},
      {"What", "--layout", "LAYOUT", "expert or rank [expert]", &workload.layout},
      {"What", "--reduction", "KIND", "exact or nested [exact]", &workload.reduction},
      {"What", "--device", "DEVICE", "cpu or cuda [cuda if a GPU is visible]", &workload.device},
      {"What", "--seed", "N", "Of the rows and the routing [4242]", &workload.seed},
      {"Limits", "--timeout", "SECONDS", "For each wait [CROSSDOCK_TIMEOUT, 300]", &job.timeout},
      {"Limits", "--time-limit", "SECONDS", "For the whole run, set-up included [900]", &job.timeLimit},
  };
}

void addReportOptions(JobFlags& job, std::vector<std::string>& baselines, std::vector<Option>& options) {
  options.push_back({"Report", "--report", "FILE.html",
                     "Also write a page with traffic, loads, phases, waits and baselines", &job.report});
  options.push_back({"Report", "--baseline", "FILE.json",
                     "Compare with an earlier bench --json, or with MPI's result; may be repeated", &baselines});
}

std::string workloadFooter() {
  constexpr std::size_t kWidth = 80;
  std::string text;
  std::string line = "Presets:";
  for (const Model& preset : modelPresets()) {
    if (line.size() + preset.name.size() >= kWidth) {
      text += line + '\n';
      line = " ";
    }
    line += ' ' + preset.name;
  }
  return text + line + "\nExit codes: 0 pass, 1 fail, 2 inconclusive, 4 unavailable, 64 bad usage or input";
}

}  // namespace crossdock::tools::cli
