#include "inspect/doctor/doctor.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <filesystem>

#include "common/ranks/gather.hpp"
#include "common/text.hpp"
#include "inspect/doctor/examination.hpp"

namespace crossdock::tools {
namespace {

using namespace doctor;

/// With their defaults filled in.
DoctorFlags completed(DoctorFlags flags) {
  // What GRPO with a Megatron policy imports. The second is where Megatron meets deep_ep.
  if (flags.image && flags.imports.empty()) {
    flags.imports = {"torch", "megatron.core.transformer.moe.fused_a2a", "transformers", "ray",
                     "nemo_rl.algorithms.grpo"};
  }
  if (flags.pythons.empty() && !flags.imports.empty()) flags.pythons = {"python3"};
  for (const std::string& program : flags.pythons) {
    if (trimmed(program).empty()) rejectInput("--python is empty; give an interpreter, such as .venv/bin/python");
  }
  for (const std::string& name : flags.imports) {
    if (name.empty() || !std::ranges::all_of(splitList(name, '.'), isVariableName))
      rejectInput(fmt::format("--import is {}; give one module, such as megatron.core", inQuotes(name)));
  }
  for (std::string& library : flags.load) {
    if (trimmed(library).empty()) rejectInput("--load is empty; give a shared library's name or path");
    // The loader would not look in the working directory for a bare name.
    if (access(library.c_str(), F_OK) == 0) library = std::filesystem::absolute(library);
  }
  return flags;
}

/// Nothing if this process is alone, and `result` then says why.
std::optional<Launch> findPeers(const DoctorFlags& flags, Result& result) {
  if (flags.image) {
    result.skip("--image");
    return std::nullopt;
  }
  try {
    auto launch = flags.local ? std::nullopt : detectLaunch();
    if (launch && launch->ranks > 1) return launch;
    result.skip(flags.local ? "--local" : "this process is alone; under a launcher, ranks are compared");
  } catch (const Error&) {
    result.skip("could not run: the launcher's variables describe no job");
  }
  return std::nullopt;
}

}  // namespace

ExitCode runDoctor(const DoctorFlags& flags, const Publish& publish) {
  const double patience = flagOrDefault("--timeout", flags.timeout, "60").seconds();
  Examination examination = examine(Evidence(completed(flags)));
  const auto report = [&] { return reportOf(examination, examination.exitCode(flags.strict), outputTakesColour()); };

  const auto launch = findPeers(flags, examination.results.back());
  Group group;
  try {
    if (launch) {
      if (launch->rank == 0)
        say(fmt::format("doctor waits up to {} s for {}; --local checks only this one", patience,
                        counted(launch->ranks, "rank")));
      group = joinJob(*launch, patience);
      compareRanks(group, *launch, examination);
    }
  } catch (const Error& error) {
    // Each rank then reports for itself, since rank 0 may be the one that is missing.
    examination.results.back().find(
        Severity::kError, fmt::format("rank {} could not be compared with the others: {}", launch->rank, error.what()),
        "start doctor on every rank, or pass --local");
    publish(report());
    return ExitCode::kFail;
  }

  if (group.rank == 0) publish(report());
  try {
    meet(group);  // A launcher may kill rank 0 in mid-report once another rank exits with a failure.
  } catch (const Error& error) {
    say(error.what());
  }
  return examination.exitCode(flags.strict);
}

}  // namespace crossdock::tools
