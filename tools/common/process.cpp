#include "common/process.hpp"

#include <fcntl.h>
#include <fmt/core.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/stat.h>
#include <sys/wait.h>

#include <algorithm>
#include <csignal>
#include <cstring>
#include <functional>
#include <thread>
#include <utility>

#include "hooks/system.hpp"

namespace crossdock::tools {
namespace {

/// A file and not a pipe, so that the child never waits for us, and a daemon that it starts cannot keep us waiting.
/// It is no Descriptor, since a forked child finds those closed.
class Capture {
 public:
  /// Its descriptor is above `taken` and the standard ones, even if those are closed.
  explicit Capture(int taken) {
    const auto file = hooks::Descriptor::checked(memfd_create("crossdock-child", MFD_CLOEXEC), "memfd_create");
    fd = fcntl(file.get(), F_DUPFD_CLOEXEC, std::max(taken, STDERR_FILENO) + 1);
    if (fd < 0) hooks::throwSystemError("opening a file for a child's output");
  }
  ~Capture() { close(fd); }
  Capture(const Capture&) = delete;
  Capture& operator=(const Capture&) = delete;

  [[nodiscard]] off_t size() const {
    struct stat status {};
    return fstat(fd, &status) == 0 ? status.st_size : 0;
  }

  [[nodiscard]] std::string read(off_t start = 0) const {
    std::string bytes(std::max<off_t>(size() - start, 0), '\0');
    bytes.resize(std::max<ssize_t>(pread(fd, bytes.data(), bytes.size(), start), 0));
    return bytes;
  }

  int fd;
};

/// Whether the child ends before `giveUp` says so. It is left unreaped, so that its group's id stays ours to signal.
bool awaitEnd(pid_t child, siginfo_t& end, const std::function<bool()>& giveUp) {
  // Short programs should be noticed at once, and a benchmark hardly be disturbed.
  for (int pause = 1; waitid(P_PID, child, &end, WEXITED | WNOHANG | WNOWAIT) == 0 && end.si_pid == 0; ++pause) {
    if (giveUp()) return false;
    std::this_thread::sleep_for(std::chrono::milliseconds(std::min(pause, 20)));
  }
  return true;
}

void endGroup(pid_t child, int signal, double seconds) {
  kill(-child, signal);
  siginfo_t end{};
  awaitEnd(child, end,
           [until = hooks::Clock::now() + hooks::fromSeconds(seconds)] { return hooks::Clock::now() > until; });
}

}  // namespace

Finished runProcess(Invocation invocation) {
  constexpr off_t kMostBytes = 64 << 20;
  constexpr off_t kKeptOutput = 64 << 10;
  const int target = invocation.answerDescriptor;
  const Capture answers(target), output(target), startError(target);
  std::vector<std::string> entries = entriesOf(invocation.environment);
  const std::vector<char*> argv = pointersTo(invocation.words), envp = pointersTo(entries);

  // A launcher may leave SIGCHLD ignored, which would discard the child's status.
  const auto disposition = std::signal(SIGCHLD, SIG_DFL);
  const pid_t child = fork();
  if (child < 0) hooks::throwSystemError("starting " + invocation.words[0]);
  setpgid(child, child);  // On both sides, so that it holds whichever runs first.
  if (child == 0) {
    prctl(PR_SET_PDEATHSIG, invocation.stopSignal);
    dup2(open("/dev/null", O_RDONLY), STDIN_FILENO);
    dup2(output.fd, STDOUT_FILENO);
    dup2(output.fd, STDERR_FILENO);
    dup2(answers.fd, target);
    // execvpe would give a file that is no program to the shell.
    (std::strchr(argv[0], '/') != nullptr ? execve : execvpe)(argv[0], argv.data(), envp.data());
    const auto cause = static_cast<char>(errno);
    _exit(static_cast<int>(write(startError.fd, &cause, 1)));
  }

  siginfo_t end{};
  auto since = hooks::Clock::now();
  off_t answered = 0;
  const auto flooded = [&] { return answers.size() + output.size() > kMostBytes; };
  Finished finished;
  finished.stopped = !awaitEnd(child, end, [&] {
    const off_t size = answers.size();
    if (invocation.secondsPerAnswer && std::exchange(answered, size) != size) since = hooks::Clock::now();
    return flooded() || hooks::toSeconds(hooks::Clock::now() - since) > invocation.seconds;
  });
  if (finished.stopped) endGroup(child, invocation.stopSignal, 5);
  if (finished.stopped || !invocation.mayLeaveDaemons) endGroup(child, SIGKILL, 1);
  waitpid(child, nullptr, WNOHANG);  // A process that is stuck in a driver cannot be killed, and is left behind.
  std::signal(SIGCHLD, disposition);

  if (const std::string cause = startError.read(); !cause.empty()) {
    const bool unlisted = cause[0] == ENOENT && std::strchr(argv[0], '/') == nullptr;
    throw Error(ErrorCode::kUnavailable,
                unlisted ? fmt::format("there is no {} in PATH", argv[0])
                         : fmt::format("starting {} failed: {}", argv[0], std::strerror(cause[0] & 0xff)));
  }
  if (finished.stopped) {
    finished.ending =
        flooded() ? "printed more than 64 MiB" : fmt::format("did not finish within {:g} s", invocation.seconds);
  } else if (end.si_code == CLD_EXITED) {
    finished.succeeded = end.si_status == 0;
    finished.ending = fmt::format("exited with status {}", end.si_status);
  } else {
    finished.ending = fmt::format("crashed ({})", strsignal(end.si_status));
  }
  finished.answers = answers.read();
  const off_t skipped = std::max<off_t>(output.size() - kKeptOutput, 0);
  finished.output = output.read(skipped);
  // Part of a line could be part of a secret, which would not be recognised.
  if (skipped > 0) finished.output.erase(0, finished.output.find('\n'));
  return finished;
}

std::vector<Record> recordsIn(std::string_view answers) {
  std::vector<Record> records(1);
  for (std::size_t end = 0; (end = answers.find('\0')) != std::string_view::npos; answers.remove_prefix(end + 1)) {
    const std::string_view entry = answers.substr(0, end);
    const std::size_t equals = entry.find('=');
    if (entry.empty()) records.emplace_back();
    if (equals != std::string_view::npos) records.back().emplace(entry.substr(0, equals), entry.substr(equals + 1));
  }
  records.pop_back();
  return records;
}

}  // namespace crossdock::tools
