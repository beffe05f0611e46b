// Vendors' shell scripts, which set variables and so have to be run.

#include <fmt/core.h>

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <filesystem>
#include <fstream>

#include "common/process.hpp"
#include "common/text.hpp"
#include "inspect/environment/resolve.hpp"

namespace crossdock::tools {
namespace {

/// Far from the descriptors that scripts open for themselves.
constexpr int kDumpDescriptor = 193;

/// Bash would take a carriage return for the end of a value, and say nothing.
void requireUnixText(const std::string& path) {
  constexpr std::size_t kMaxBytes = 16 << 20;
  if (access(path.c_str(), R_OK) != 0)
    rejectInput(fmt::format("cannot read the script {}: {}", path, std::strerror(errno)));
  if (std::filesystem::is_fifo(path)) return;  // It can be read only once.
  if (!std::filesystem::is_regular_file(path) || std::filesystem::file_size(path) > kMaxBytes) {
    rejectInput(fmt::format("the script {} is not a file of at most 16 MiB", path));
  }
  std::ifstream file(path);
  const std::string text(std::istreambuf_iterator<char>(file), {});
  if (text.starts_with("\ufeff") || text.find('\0') != std::string::npos) {
    rejectInput(fmt::format("the script {} is not plain text; save it as UTF-8 without a byte-order mark", path));
  }
  if (const std::size_t at = text.find('\r'); at != std::string::npos) {
    rejectInput(fmt::format("{}, line {}: there is a carriage return (CRLF); save the script with Unix line ends", path,
                            std::count(text.data(), text.data() + at, '\n') + 1));
  }
}

/// The shell writes its environment before the script and after it, and again on exit, in case the script calls that.
/// The script is a command of its own, since bash ignores `set -e` on the left of && and in a condition.
std::string driverFor(const std::string& path) {
  return fmt::format(
      "crossdock_dump() {{ /usr/bin/env -0 && printf '\\0'; }} >&{} 2>/dev/null; "
      "crossdock_dump_unless() {{ [ \"$1\" = 0 ] || return \"$1\"; crossdock_dump; }} 2>/dev/null; "
      "crossdock_dump; trap crossdock_dump EXIT; . {}; crossdock_dump_unless \"$?\"",
      kDumpDescriptor, shellQuoted(path.starts_with('/') ? path : "./" + path));
}

Environment exportedIn(const Record& dump) {
  Environment exported;
  for (const auto& [name, value] : dump) {
    if (isVariableName(name)) exported[name].text = value;
  }
  for (const char* shellsOwn : {"_", "OLDPWD", "PWD", "SHLVL"}) exported.erase(shellsOwn);
  return exported;
}

/// Drops whole lines, since `set -x` prints a value in quotes of its own choosing.
std::string withoutSecrets(const std::string& output, const std::vector<Environment>& dumps) {
  constexpr std::size_t kMostLines = 20;
  constexpr std::size_t kLongestLine = 400;
  std::vector<std::string> signs;
  for (const Environment& dump : dumps) {
    for (const auto& [name, value] : dump) {
      if (!isSecret(name, value.text)) continue;
      signs.push_back(name + "=");
      for (const std::string& line : splitList(value.text, '\n')) {
        for (const std::string& piece : splitList(line, '\'')) signs.push_back(piece);
      }
    }
  }
  std::erase(signs, "");
  std::vector<std::string> lines = splitList(trimmed(output), '\n');
  std::erase_if(lines, [](const std::string& line) { return line.find("crossdock_dump") != std::string::npos; });
  if (lines.size() > kMostLines) lines.erase(lines.begin(), lines.end() - kMostLines);
  for (std::string& line : lines) {
    const std::size_t equals = line.find('=');
    const std::size_t start = line.find_last_of(" \t", equals) + 1;
    const std::string assigned = equals == std::string::npos ? "" : line.substr(start, equals - start);
    const auto shows = [&](const std::string& sign) { return line.find(sign) != std::string::npos; };
    if (isSecret(assigned, line) || std::ranges::any_of(signs, shows)) line = kRedacted;
    line = "  " + line.substr(0, kLongestLine);
  }
  return joined(lines, "\n");
}

}  // namespace

ScriptResult sourceScript(const std::string& path, const Environment& environment, double seconds) {
  requireUnixText(path);
  // A job's PATH may lack the system's folders.
  const char* bash = access("/bin/bash", X_OK) == 0 ? "/bin/bash" : "bash";
  const Finished shell = runProcess({.words = {bash, "--noprofile", "--norc", "-c", driverFor(path)},
                                     .seconds = seconds,
                                     .environment = environment,
                                     .answerDescriptor = kDumpDescriptor,
                                     .mayLeaveDaemons = true});
  std::vector<Environment> dumps;
  std::ranges::transform(recordsIn(shell.answers), std::back_inserter(dumps), exportedIn);
  const bool worked = shell.succeeded && dumps.size() >= 2;
  dumps.push_back(environment);
  ScriptResult result{.output = withoutSecrets(shell.output, dumps)};
  if (!worked) {
    const std::string failure = shell.succeeded ? "left the shell before its environment could be read" : shell.ending;
    rejectInput(fmt::format("the script {} {}; it has to work with `source` in bash, and end with status 0{}{}", path,
                            failure, result.output.empty() ? "" : ". It printed:\n", result.output));
  }
  const Environment& before = dumps[0];
  const Environment& after = dumps[1];
  for (const auto& [name, value] : before) {
    if (!after.contains(name)) result.changes[name] = std::nullopt;
  }
  for (const auto& [name, value] : after) {
    const Given* old = findVariable(before, name);
    if (old == nullptr || old->text != value.text) result.changes[name] = value.text;
  }
  return result;
}

}  // namespace crossdock::tools
