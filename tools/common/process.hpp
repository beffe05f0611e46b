#pragma once

// Other programs, which may crash, hang or never stop printing.

#include <unistd.h>

#include <csignal>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "common/input/environment.hpp"

namespace crossdock::tools {

struct Invocation {
  std::vector<std::string> words;  ///< The first is looked for on this process's PATH.
  double seconds;
  Environment environment = processEnvironment();
  int answerDescriptor = STDOUT_FILENO;  ///< Where the program writes what it was started for.
  bool secondsPerAnswer = false;         ///< The clock starts again whenever it writes there.
  bool mayLeaveDaemons = false;          ///< What it starts may live on, unless it had to be stopped.
  int stopSignal = SIGKILL;              ///< Any other is followed by a kill five seconds later.
};

struct Finished {
  bool succeeded = false;
  bool stopped = false;  ///< It ran out of time, or printed too much.
  std::string ending{};  ///< Such as "exited with status 1" or "crashed (Aborted)".
  std::string answers{};
  std::string output{};  ///< The last whole lines of everything else that it printed.
};

/// Runs the program without input, in a process group of its own. Throws kUnavailable if it cannot be started.
[[nodiscard]] Finished runProcess(Invocation invocation);

using Record = std::multimap<std::string, std::string, std::less<>>;
/// Reads answers in the form of `env -0`, with an empty entry after each record. One that is cut short is left out.
[[nodiscard]] std::vector<Record> recordsIn(std::string_view answers);

}  // namespace crossdock::tools
