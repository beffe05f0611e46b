#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <string_view>

#include "common/document/node.hpp"
#include "common/input/settings.hpp"
#include "crossdock/error.hpp"

namespace crossdock::tools {

enum class ExitCode : std::uint8_t { kPass = 0, kFail = 1, kInconclusive = 2, kUnavailable = 4, kUsage = 64 };

/// "PASS", "INCONCLUSIVE" or, for all the rest, "FAIL".
[[nodiscard]] std::string_view verdictOf(ExitCode exit);

/// A command's result, in both of the forms that standard output can take, and as a page if --report asks for one.
struct Report {
  ExitCode exit = ExitCode::kFail;
  std::string text{};
  std::string json{};
  std::string html{};
};

/// Called at most once for a command, perhaps on another thread. The process may end as soon as it returns.
using Publish = std::function<void(const Report&)>;

/// The fields with which every command's JSON starts; `command` is empty if none was recognised. Fields may be added
/// under the same format_version, but never removed or changed.
[[nodiscard]] Node reportHead(std::string_view command, ExitCode exit);
/// That head, the entries of `fields`, and the settings.
[[nodiscard]] std::string reportJson(std::string_view command, ExitCode exit, const Node& fields,
                                     const Settings& settings);

/// For a command that `error` stopped. The text leaves out the message, which belongs on standard error.
[[nodiscard]] Report failureReport(std::string_view command, const Error& error, const Settings& settings = {},
                                   std::optional<ExitCode> exit = {});

/// The exception being handled, as an Error. Other kinds are blamed on `rank`, unless that is -1.
[[nodiscard]] Error currentError(int rank = -1);

/// Writes one message to standard error, in one piece.
void say(std::string_view message);

}  // namespace crossdock::tools
