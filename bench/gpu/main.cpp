// The GPU benchmark. README.md describes it.

#include <fmt/core.h>

#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <string_view>

#include "bench.hpp"
#include "cuda/driver/gpu.hpp"
#include "measure/launch/local_ranks.hpp"

namespace crossdock::bench {
namespace {

using tools::ExitCode;

constexpr std::chrono::seconds kTimeLimit{280};

/// Runs `measure` in fresh processes, and returns rank 0's text. This one must stay clear of CUDA, so that it can fork.
std::string onRanks(int ranks, const std::function<std::string(const Group&)>& measure) {
  static const auto kDeadline = std::chrono::steady_clock::now() + kTimeLimit;
  const tools::LocalResult result = tools::runLocalRanks(ranks, kTimeLimit.count(), kDeadline, [&](const Group& group) {
    return tools::Report{.exit = ExitCode::kPass, .text = measure(group)};
  });
  if (!result.outcome) throw Error(ErrorCode::kTimeout, fmt::format("not done after {} s", kTimeLimit.count()));
  if (const auto* error = std::get_if<Error>(&*result.outcome)) throw *error;
  return std::get<tools::Report>(*result.outcome).text;
}

std::string describeMachine() {
  const int version = cuda::driver().version;
  return fmt::format("# {} x {}\n\nA driver for CUDA {}.{}; kernels for {}.\n", cuda::deviceCount(),
                     cuda::Gpu::at(0).name(), version / 1000, version % 1000 / 10, cuda::architectures());
}

void print(const std::string& section) {
  fmt::print("{}\n", section);
  std::fflush(stdout);
}

ExitCode run(const std::vector<std::string_view>& arguments) {
  GpuOptions options;
  for (std::size_t i = 0; i < arguments.size(); ++i) {
    if (arguments[i] == "--smoke") {
      options.smoke = true;
    } else if (arguments[i] == "--nccl" && i + 1 < arguments.size()) {
      options.nccl = arguments[++i];
    } else {
      fmt::print(stderr, "Usage: crossdock-bench-gpu [--smoke] [--nccl LIBRARY|none]\n");
      return arguments[i] == "--help" ? ExitCode::kPass : ExitCode::kUsage;
    }
  }
  setenv("NCCL_SOCKET_IFNAME", "lo", 0);  // All ranks are on this machine.

  print(onRanks(1, [](const Group&) { return describeMachine(); }));
  print(onRanks(1, [&](const Group&) { return measureBandwidths(options); }));
  print(onRanks(1, [&](const Group&) { return measureThreads(options); }));
  const int gpus = std::stoi(onRanks(1, [](const Group&) { return std::to_string(cuda::deviceCount()); }));
  if (gpus > 1) print(onRanks(gpus, [&](const Group& group) { return measureAcrossGpus(options, group); }));
  return ExitCode::kPass;
}

}  // namespace
}  // namespace crossdock::bench

int main(int argc, char** argv) {
  using namespace crossdock;
  try {
    return static_cast<int>(bench::run({argv + 1, argv + argc}));
  } catch (const std::exception& exception) {
    std::fprintf(stderr, "crossdock-bench-gpu: %s\n", exception.what());
    const auto* error = dynamic_cast<const Error*>(&exception);
    const bool unavailable = error != nullptr && error->code() == ErrorCode::kUnavailable;
    return static_cast<int>(unavailable ? tools::ExitCode::kUnavailable : tools::ExitCode::kFail);
  }
}
