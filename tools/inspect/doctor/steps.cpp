#include "inspect/doctor/steps.hpp"

#include <fcntl.h>
#include <fmt/core.h>
#include <spawn.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <cstring>
#include <numeric>
#include <thread>

#include "common/text.hpp"
#include "hooks/system.hpp"

namespace crossdock::tools::doctor {
namespace {

using namespace std::chrono_literals;
using Fate = Answer::Fate;

std::vector<char*> pointersTo(std::vector<std::string>& words) {
  std::vector<char*> pointers(words.size() + 1);
  std::transform(words.begin(), words.end(), pointers.begin(), [](std::string& word) { return word.data(); });
  return pointers;
}

std::size_t sizeOf(const hooks::Descriptor& file) {
  struct stat status {};
  return fstat(file.get(), &status) == 0 ? status.st_size : 0;
}

std::string contentsOf(const hooks::Descriptor& file, std::size_t offset = 0) {
  std::string bytes(sizeOf(file) - offset, '\0');
  bytes.resize(std::max<ssize_t>(pread(file.get(), bytes.data(), bytes.size(), static_cast<off_t>(offset)), 0));
  return bytes;
}

/// The whole ones. A death may cut the last short.
std::vector<Answer> decodeAnswers(const std::string& bytes) {
  std::vector<Answer> answers;
  try {
    Answer next;
    for (hooks::Decoder in(bytes); !in.empty();) {
      const auto field = in.get<Field>();
      next.fields.emplace(field, in.getText());
      if (field == Field::kEnd) answers.push_back(std::exchange(next, {}));
    }
  } catch (const Error&) {
    return answers;
  }
  return answers;
}

/// It writes to files, not pipes, so it never waits for us, and a daemon that it starts cannot keep us waiting.
class Child {
 public:
  Child(std::vector<std::string> words, std::vector<std::string> variables)
      : answers_(hooks::Descriptor::checked(memfd_create("answers", MFD_CLOEXEC), "memfd_create")),
        output_(hooks::Descriptor::checked(memfd_create("output", MFD_CLOEXEC), "memfd_create")) {
    posix_spawn_file_actions_t files;
    posix_spawn_file_actions_init(&files);
    posix_spawn_file_actions_adddup2(&files, output_.get(), STDOUT_FILENO);
    posix_spawn_file_actions_adddup2(&files, output_.get(), STDERR_FILENO);
    posix_spawn_file_actions_adddup2(&files, answers_.get(), kAnswerDescriptor);
    posix_spawn_file_actions_addopen(&files, STDIN_FILENO, "/dev/null", O_RDONLY, 0);
    posix_spawnattr_t attributes;
    posix_spawnattr_init(&attributes);
    posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETPGROUP);
    const int failure = posix_spawnp(&pid_, words[0].c_str(), &files, &attributes, pointersTo(words).data(),
                                     pointersTo(variables).data());
    posix_spawnattr_destroy(&attributes);
    posix_spawn_file_actions_destroy(&files);
    errno = failure;
    if (failure != 0) hooks::throwSystemError("starting " + words[0]);
  }

  /// Its answers, and after them what became of it. That means nothing if it answered every step.
  std::vector<Answer> finish(double seconds) {
    auto deadline = hooks::Clock::now() + hooks::fromSeconds(seconds);
    siginfo_t end{};
    for (std::size_t seen = 0; !ended(end) && hooks::Clock::now() < deadline; std::this_thread::sleep_for(1ms)) {
      const std::size_t size = sizeOf(answers_);
      if (std::exchange(seen, size) != size) deadline = hooks::Clock::now() + hooks::fromSeconds(seconds);
    }
    const bool hung = !ended(end);
    kill(-pid_, SIGKILL);
    // A process that is stuck in a driver cannot be killed, and is left behind.
    for (int tries = 0; tries < 200 && waitpid(pid_, nullptr, WNOHANG) == 0; ++tries) std::this_thread::sleep_for(1ms);

    std::vector<Answer> answers = decodeAnswers(contentsOf(answers_));
    const std::string how = hung                        ? fmt::format("did not finish within {} s", seconds)
                            : end.si_code == CLD_EXITED ? fmt::format("ended the process with status {}", end.si_status)
                                                        : fmt::format("crashed ({})", strsignal(end.si_status));
    answers.push_back({hung ? Fate::kHung : Fate::kDied, how + lastWords()});
    return answers;
  }

 private:
  /// Leaves it unreaped, so that its group's id stays ours to signal.
  bool ended(siginfo_t& end) const {
    return waitid(P_PID, pid_, &end, WEXITED | WNOHANG | WNOWAIT) != 0 || end.si_pid != 0;
  }

  [[nodiscard]] std::string lastWords() const {
    constexpr std::size_t kLongest = 400;
    const std::size_t size = sizeOf(output_);
    const std::string tail(trimmed(contentsOf(output_, size - std::min(size, kLongest))));
    const std::size_t start = tail.rfind('\n');
    // Part of a line could be part of a secret, which would not be recognised.
    if (tail.empty() || (start == std::string::npos && size > kLongest)) return "";
    return fmt::format(", after printing \"{}\"", tail.substr(start + 1));
  }

  hooks::Descriptor answers_;
  hooks::Descriptor output_;
  pid_t pid_ = 0;
};

std::vector<Answer> runChild(const std::vector<std::string>& words, const VariableValues& environment, double seconds) {
  // The PSM libraries, which libfabric may link, would leave a file in the working directory at a crash.
  std::vector<std::string> variables{"IPATH_NO_BACKTRACE=1", "HFI_NO_BACKTRACE=1"};
  for (const auto& [name, value] : environment) variables.push_back(fmt::format("{}={}", name, value));
  std::signal(SIGCHLD, SIG_DFL);  // Were it ignored, as a parent may leave it, the child's status would be lost.
  try {
    std::vector<Answer> answers = Child(words, std::move(variables)).finish(seconds);
    if (answers.size() == 1)
      return {{Fate::kNotRun, "a new process, before it loaded anything of ours, " + answers[0].cause}};
    answers.erase(answers.begin());
    return answers;
  } catch (const Error& error) {
    return {{Fate::kNotRun, error.what()}};
  }
}

}  // namespace

std::vector<std::string> Answer::all(Field field) const {
  std::vector<std::string> values;
  for (auto [entry, end] = fields.equal_range(field); entry != end; ++entry) values.push_back(entry->second);
  return values;
}

std::string Answer::first(Field field) const { return fields.contains(field) ? fields.lower_bound(field)->second : ""; }

std::vector<Answer> takeSteps(std::span<const Step> steps, const VariableValues& environment, double seconds,
                              const std::vector<std::string>& command) {
  std::vector<Answer> answers(steps.size());
  std::vector<std::size_t> left(steps.size());
  std::iota(left.begin(), left.end(), 0);
  while (!left.empty()) {
    std::vector<std::string> words = command;
    if (words.empty()) words = {"/proc/self/exe", std::string(kStepsArgument)};
    for (const std::size_t step : left) words.push_back(static_cast<char>(steps[step].kind) + steps[step].library);
    const std::vector<Answer> got = runChild(words, environment, seconds);
    if (got[0].fate == Fate::kNotRun) {
      for (const std::size_t step : left) answers[step] = got[0];
      break;
    }
    for (std::size_t i = 0; i < std::min(got.size(), left.size()); ++i) answers[left[i]] = got[i];
    if (got.size() >= left.size()) break;
    left.erase(left.begin() + std::ssize(got) - 1);
  }
  return answers;
}

}  // namespace crossdock::tools::doctor
