#include "common/report.hpp"

#include <fmt/core.h>

#include <array>
#include <cstdio>
#include <new>

#include "common/document/document.hpp"
#include "common/progress.hpp"
#include "common/text.hpp"

namespace crossdock::tools {

std::string_view verdictOf(ExitCode exit) {
  return exit == ExitCode::kPass ? "PASS" : exit == ExitCode::kInconclusive ? "INCONCLUSIVE" : "FAIL";
}

Node reportHead(std::string_view command, ExitCode exit) {
  return Node::map({{"format_version", 1},
                    {"command", Node::unlessEmpty(command)},
                    {"version", CROSSDOCK_VERSION},
                    {"verdict", verdictOf(exit)},
                    {"exit_code", static_cast<int>(exit)}});
}

std::string reportJson(std::string_view command, ExitCode exit, const Node& fields, const Settings& settings) {
  Node report = reportHead(command, exit);
  for (const Node& field : fields.entries()) report.set(field.key(), field);
  Node& values = report.set("settings", Node::map());
  for (const Setting& setting : settings.values) {
    const auto number = parseInteger(setting.value);
    values.set(setting.name,
               Node::map({{"value", number ? Node(*number) : Node(setting.value)}, {"origin", setting.origin}}));
  }
  report.set("notes", settings.notes);
  return writeJson(report);
}

Report failureReport(std::string_view command, const Error& error, const Settings& settings,
                     std::optional<ExitCode> exit) {
  constexpr std::array kKinds{"invalid_argument", "mismatch",  "out_of_memory", "overflow", "unavailable", "timeout",
                              "rank_gone",        "link_down", "interrupted",   "protocol", "system"};
  static_assert(kKinds.size() == static_cast<std::size_t>(ErrorCode::kSystem) + 1);
  const char* kind = kKinds[std::min(static_cast<std::size_t>(error.code()), kKinds.size() - 1)];
  Node fields =
      Node::map({{"error", Node::map({{"kind", kind}, {"message", error.what()}, {"ranks", error.ranks()}})}});
  if (command == "probe") {
    // Scripts find the same keys as after a whole run, with null for what is not known.
    for (const char* key : {"ranks", "nodes", "hidden", "experts", "topk", "digest"}) fields.set(key, {});
    for (const Setting& setting : settings.values) {
      if (fields.find(setting.name) != nullptr) fields.set(setting.name, parseInteger(setting.value));
    }
  }
  const ExitCode code = exit.value_or(error.code() == ErrorCode::kInvalidArgument ? ExitCode::kUsage
                                      : error.code() == ErrorCode::kUnavailable   ? ExitCode::kUnavailable
                                                                                  : ExitCode::kFail);
  return {code, code == ExitCode::kFail ? "FAIL\n" : "", reportJson(command, code, fields, settings)};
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
  showProgress("");
  const std::string line = fmt::format("crossdock: {}{}", message, message.ends_with('\n') ? "" : "\n");
  std::fwrite(line.data(), 1, line.size(), stderr);
}

}  // namespace crossdock::tools
