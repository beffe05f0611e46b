#include "ops/report.hpp"

#include <fmt/core.h>

#include <cstdio>
#include <new>

#include "ops/json.hpp"
#include "ops/progress.hpp"

namespace crossdock::ops {

std::string_view verdictOf(ExitCode exit) {
  return exit == ExitCode::kPass ? "PASS" : exit == ExitCode::kInconclusive ? "INCONCLUSIVE" : "FAIL";
}

Report failureReport(std::string_view command, const Error& error, const Settings& settings) {
  const ExitCode exit = error.code() == ErrorCode::kInvalidArgument ? ExitCode::kUsage
                        : error.code() == ErrorCode::kUnavailable   ? ExitCode::kUnavailable
                                                                    : ExitCode::kFail;
  return {exit, exit == ExitCode::kFail ? "FAIL\n" : "", toJson(command, exit, error, settings)};
}

Error currentError(int rank) {
  const std::vector<int> ranks(rank < 0 ? 0 : 1, rank);
  const std::string who = rank < 0 ? "the program" : fmt::format("rank {}", rank);
  try {
    throw;
  } catch (const Error& error) {
    return error;
  } catch (const std::bad_alloc&) {
    return {ErrorCode::kOutOfMemory, who + " ran out of memory; use a smaller shape", ranks, rank};
  } catch (const std::exception& error) {
    return {ErrorCode::kSystem, fmt::format("{} failed: {}", who, error.what()), ranks, rank};
  }
}

void say(std::string_view message) {
  const std::string line =
      fmt::format("{}crossdock: {}{}", progressEraser(), message, message.ends_with('\n') ? "" : "\n");
  std::fwrite(line.data(), 1, line.size(), stderr);
}

}  // namespace crossdock::ops
