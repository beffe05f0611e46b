#include "measure/bench/mpi_baseline.hpp"

#include <fmt/core.h>
#include <unistd.h>

#include <algorithm>
#include <filesystem>

#include "common/document/document.hpp"
#include "common/process.hpp"
#include "common/text.hpp"
#include "measure/bench/baselines.hpp"
#include "measure/launch/cores.hpp"

namespace crossdock::tools {
namespace {

constexpr const char* kMpiProgram = "crossdock-bench-baseline";

std::optional<std::string> findMpiProgram() {
  std::error_code failure;
  const std::filesystem::path folder = std::filesystem::read_symlink("/proc/self/exe", failure).parent_path();
  for (const std::filesystem::path& path : {folder / "bench" / kMpiProgram, folder / kMpiProgram}) {
    if (!failure && access(path.c_str(), X_OK) == 0) return path;
  }
  return std::nullopt;
}

std::optional<std::string> whyNotMpi(const Workload& workload, const JobPlan& plan) {
  const Routing& routing = workload.routing;
  if (workload.onGpus || workload.dtype != DType::kBF16) return "its baseline moves only BF16, on the CPU.";
  if (plan.launch || plan.simulatedNodes.size() > 1) {
    return fmt::format(
        "it is started only for local ranks on one node. Run {} under mpirun, and give its output to "
        "--baseline.",
        kMpiProgram);
  }
  if (routing.skewed || routing.file || (routing.rule && routing.rule->groups > 1) ||
      workload.experts % plan.ranks != 0) {
    return "its baseline has only uniform routing, over equally many experts a rank.";
  }
  return std::nullopt;
}

std::vector<std::string> mpiCommandFor(const std::string& program, const Workload& workload, int ranks,
                                       std::int64_t iterations, const char* copying) {
  const std::vector<int> cpus = cpusByCore();
  const std::size_t share = cpus.size() / ranks;
  std::vector<std::string> words;
  const auto add = [&](const std::string& line) { std::ranges::move(splitList(line, ' '), std::back_inserter(words)); };
  add(fmt::format(
      "mpirun --allow-run-as-root --oversubscribe --bind-to none --host localhost:{0} -n {0} --mca plm "
      "isolated --mca oob_tcp_if_include lo --mca pml ob1 --mca btl self,vader --mca mpi_yield_when_idle {1} "
      "--mca btl_vader_single_copy_mechanism {2}",
      ranks, share == 0 ? 1 : 0, copying));
  words.push_back(program);
  add(fmt::format("mpi --tokens {} --hidden {} --experts {} --topk {} --layout {} --iterations {} --warmup {}",
                  workload.tokens, workload.hidden, workload.experts, workload.topk, workload.layoutName(), iterations,
                  iterations / 4));
  std::vector<std::string> pins;
  for (int rank = 0; rank < ranks && share > 0; ++rank) pins.push_back(std::to_string(cpus[rank * share]));
  if (!pins.empty()) add("--cpus " + joined(pins, ","));
  return words;
}

/// Returns mpirun's standard output, or throws kUnavailable.
std::string runMpi(std::vector<std::string> words, double limitSeconds) {
  // Unlike a kill, this signal lets mpirun take its ranks with it.
  const Finished mpirun = runProcess({.words = std::move(words), .seconds = limitSeconds, .stopSignal = SIGTERM});
  if (mpirun.succeeded) return mpirun.answers;
  std::vector<std::string> lines = splitList(mpirun.output, '\n');
  std::erase_if(lines, [](const std::string& line) { return folded(line).empty(); });
  throw Error(ErrorCode::kUnavailable,
              fmt::format("mpirun {}{}", mpirun.ending, lines.empty() ? "." : ": " + lines[0]));
}

}  // namespace

Contender measureMpi(const Workload& workload, const JobPlan& plan, std::optional<std::int64_t> iterations) {
  if (const auto reason = whyNotMpi(workload, plan)) return {"MPI", *reason};
  const auto program = findMpiProgram();
  if (!program) return {"MPI", fmt::format("there is no {} beside this program; `make bench` builds it.", kMpiProgram)};

  const double values = static_cast<double>(workload.tokens) * workload.hidden * plan.ranks * plan.ranks;
  const auto count = iterations.value_or(static_cast<std::int64_t>(std::clamp(0x1p28 / values, 8.0, 500.0)));
  Contender best{"MPI", "Pack, MPI_Alltoallv, unpack; one thread a rank. Run just before."};
  std::string failure;
  // Each of Open MPI's ways through shared memory is the faster somewhere.
  for (const char* copying : {"cma", "none"}) {
    try {
      const std::string printed = runMpi(mpiCommandFor(*program, workload, plan.ranks, count, copying),
                                         std::min(60.0, plan.timeLimitSeconds / 12));
      const double seconds = roundTripSecondsIn(parseJson(printed, Place::of("its output")));
      best.seconds = std::min(best.seconds.value_or(seconds), seconds);
    } catch (const Error& error) {
      failure = error.what();
    }
  }
  return best.seconds ? best : Contender{"MPI", failure};
}

}  // namespace crossdock::tools
