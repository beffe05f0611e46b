#include "inspect/environment/script.hpp"

#include <fcntl.h>
#include <fmt/core.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <csignal>
#include <cstring>
#include <thread>

#include "common/text.hpp"
#include "crossdock/error.hpp"
#include "hooks/system.hpp"

namespace crossdock::tools {
namespace {

using hooks::Descriptor;

constexpr std::size_t kMaxBytes = 16 << 20;
/// Far from the descriptors that scripts open for themselves.
constexpr int kDumpDescriptor = 193;
constexpr std::array kShellsOwn{"_", "OLDPWD", "PWD", "SHLVL"};

std::size_t sizeOf(const Descriptor& file) {
  struct stat status {};
  return fstat(file.get(), &status) == 0 ? status.st_size : 0;
}

/// Reads nothing from a pipe, which is left for the shell.
std::string contentOf(const Descriptor& file) {
  std::string content(std::min(sizeOf(file), kMaxBytes), '\0');
  content.resize(std::max<ssize_t>(pread(file.get(), content.data(), content.size(), 0), 0));
  return content;
}

/// Above the standard descriptors, even if those are closed.
Descriptor scratchFile() {
  const Descriptor file = Descriptor::checked(memfd_create("crossdock-script", MFD_CLOEXEC), "memfd_create");
  return Descriptor::checked(fcntl(file.get(), F_DUPFD_CLOEXEC, 3), "fcntl");
}

/// Bash would take a carriage return for the end of a value, and say nothing.
void requireUnixText(const std::string& path) {
  struct stat status {};
  if (access(path.c_str(), R_OK) != 0 || stat(path.c_str(), &status) != 0) {
    rejectInput(fmt::format("cannot read the script {}: {}", path, std::strerror(errno)));
  }
  if (S_ISFIFO(status.st_mode)) return;
  if (!S_ISREG(status.st_mode)) rejectInput(fmt::format("the script {} is not a file", path));
  const std::string text = contentOf(Descriptor::checked(open(path.c_str(), O_RDONLY | O_CLOEXEC), "open"));
  if (text.size() == kMaxBytes) rejectInput(fmt::format("the script {} is over the limit of 16 MiB", path));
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

std::string findBash(const Environment& environment) {
  const Given* path = findVariable(environment, "PATH");
  for (const std::string& folder : splitList(joinPathLists("/bin:/usr/bin", path ? path->text : ""), ':')) {
    if (access((folder + "/bash").c_str(), X_OK) == 0) return folder + "/bash";
  }
  throw Error(ErrorCode::kUnavailable, "--source needs bash, and there is none on PATH; install it");
}

pid_t startShell(const std::string& path, const Environment& environment, int dumps, int output) {
  std::vector<std::string> words{findBash(environment), "--noprofile", "--norc", "-c", driverFor(path)};
  std::vector<std::string> entries = entriesOf(environment);
  const std::vector<char*> argv = pointersTo(words);
  const std::vector<char*> envp = pointersTo(entries);
  // Copies, since a forked child finds every Descriptor closed.
  const std::array copies{fcntl(dumps, F_DUPFD_CLOEXEC, kDumpDescriptor + 1), fcntl(output, F_DUPFD_CLOEXEC, 3)};
  const pid_t child = copies[0] < 0 || copies[1] < 0 ? -1 : fork();
  if (child == 0) {
    setpgid(0, 0);
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    dup2(open("/dev/null", O_RDONLY), STDIN_FILENO);
    dup2(copies[1], STDOUT_FILENO);
    dup2(copies[1], STDERR_FILENO);
    dup2(copies[0], kDumpDescriptor);
    execve(argv[0], argv.data(), envp.data());
    _exit(126);
  }
  const int failure = errno;
  for (const int copy : copies) close(copy);
  errno = failure;
  if (child < 0) hooks::throwSystemError("starting bash");
  setpgid(child, child);
  return child;
}

/// Returns what went wrong, if anything.
std::string awaitShell(pid_t child, const Descriptor& output, std::chrono::milliseconds patience) {
  const auto deadline = hooks::Clock::now() + patience;
  int status = 0;
  while (waitpid(child, &status, WNOHANG) == 0) {
    const bool late = hooks::Clock::now() > deadline;
    if (late || sizeOf(output) > kMaxBytes) {
      kill(-child, SIGKILL);
      waitpid(child, nullptr, 0);
      return late ? fmt::format("did not end within {:g} s", hooks::toSeconds(patience)) : "printed more than 16 MiB";
    }
    std::this_thread::sleep_for(std::chrono::milliseconds(2));
  }
  if (WIFSIGNALED(status)) return fmt::format("was ended by signal {}", WTERMSIG(status));
  return WEXITSTATUS(status) == 0 ? "" : fmt::format("failed with status {}", WEXITSTATUS(status));
}

/// Each dump is entries that end in NUL, and then one more NUL.
std::vector<Environment> parseDumps(const std::string& bytes) {
  std::vector<Environment> dumps;
  Environment current;
  std::vector<std::string> entries = splitList(bytes, '\0');
  if (!entries.empty()) entries.pop_back();
  for (const std::string& entry : entries) {
    const std::string name = entry.substr(0, entry.find('='));
    if (entry.empty()) {
      dumps.push_back(std::exchange(current, {}));
    } else if (name.size() < entry.size() && isVariableName(name) &&
               std::find(kShellsOwn.begin(), kShellsOwn.end(), name) == kShellsOwn.end()) {
      current[name].text = entry.substr(name.size() + 1);
    }
  }
  return dumps;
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
    if (isSecret(assigned, line) || std::any_of(signs.begin(), signs.end(), shows)) line = kRedacted;
    line = "  " + line.substr(0, kLongestLine);
  }
  return joined(lines, "\n");
}

}  // namespace

ScriptResult sourceScript(const std::string& path, const Environment& environment, std::chrono::milliseconds patience) {
  requireUnixText(path);
  const Descriptor dumpFile = scratchFile();
  const Descriptor outputFile = scratchFile();
  // A launcher may leave SIGCHLD ignored, which would discard the shell's status.
  const auto disposition = std::signal(SIGCHLD, SIG_DFL);
  std::string failure =
      awaitShell(startShell(path, environment, dumpFile.get(), outputFile.get()), outputFile, patience);
  std::signal(SIGCHLD, disposition);

  std::vector<Environment> dumps = parseDumps(contentOf(dumpFile));
  if (failure.empty() && dumps.size() < 2) failure = "left the shell before its environment could be read";
  dumps.push_back(environment);
  ScriptResult result{.output = withoutSecrets(contentOf(outputFile), dumps)};
  if (!failure.empty()) {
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
