#include "measure/bench/mpi_baseline.hpp"

#include <fcntl.h>
#include <fmt/core.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <cstdio>
#include <filesystem>
#include <memory>
#include <sstream>
#include <thread>

#include "common/document/document.hpp"
#include "common/text.hpp"
#include "hooks/system.hpp"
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
  const auto add = [&](const std::string& line) {
    std::istringstream in(line);
    for (std::string word; in >> word;) words.push_back(word);
  };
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

using ScratchFile = std::unique_ptr<std::FILE, int (*)(std::FILE*)>;

std::string startOf(const ScratchFile& file) {
  std::string text(4096, '\0');
  text.resize(std::max<ssize_t>(pread(fileno(file.get()), text.data(), text.size(), 0), 0));
  return text;
}

/// Returns mpirun's standard output, or throws kUnavailable.
std::string runMpi(std::vector<std::string> words, double limitSeconds) {
  constexpr int kNotFound = 127;
  const ScratchFile output(std::tmpfile(), std::fclose);
  const ScratchFile errors(std::tmpfile(), std::fclose);
  if (!output || !errors) hooks::throwSystemError("making a file for mpirun's output");
  std::vector<char*> arguments(words.size() + 1);
  std::transform(words.begin(), words.end(), arguments.begin(), [](std::string& word) { return word.data(); });
  const pid_t child = fork();
  if (child < 0) hooks::throwSystemError("starting mpirun");
  if (child == 0) {
    prctl(PR_SET_PDEATHSIG, SIGTERM);  // Unlike a kill, this lets mpirun take its ranks with it.
    dup2(open("/dev/null", O_RDONLY | O_CLOEXEC), STDIN_FILENO);
    dup2(fileno(output.get()), STDOUT_FILENO);
    dup2(fileno(errors.get()), STDERR_FILENO);
    execvp(arguments[0], arguments.data());
    _exit(kNotFound);
  }

  int status = 0;
  const auto endsWithin = [&](double seconds) {
    const auto deadline = hooks::Clock::now() + hooks::fromSeconds(seconds);
    for (; waitpid(child, &status, WNOHANG) == 0; std::this_thread::sleep_for(std::chrono::milliseconds(20))) {
      if (hooks::Clock::now() > deadline) return false;
    }
    return true;
  };
  if (!endsWithin(limitSeconds)) {
    kill(child, SIGTERM);
    if (!endsWithin(5) && kill(child, SIGKILL) == 0) endsWithin(1);
    throw Error(ErrorCode::kUnavailable, fmt::format("its baseline did not finish within {:g} s.", limitSeconds));
  }
  if (status == 0) return startOf(output);
  if (WEXITSTATUS(status) == kNotFound) throw Error(ErrorCode::kUnavailable, "there is no mpirun in PATH.");
  std::istringstream said(startOf(errors));
  std::string line;
  while (getline(said, line) && folded(line).empty()) {
  }
  throw Error(ErrorCode::kUnavailable, fmt::format("mpirun failed: {}", line));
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
