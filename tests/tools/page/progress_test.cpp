// Progress, on a real pseudo-terminal and off it.

#include "common/progress.hpp"

#include <pty.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <cstdlib>

#include "measure/bench/bench.hpp"
#include "measure/probe/probe.hpp"
#include "program.hpp"

namespace crossdock::tools {
namespace {

const std::string kErase = "\r\x1b[K";

/// All that `action` writes, in a process of its own, to a terminal of 50 columns.
std::string onTerminal(const std::function<void()>& action, const char* kind = "xterm") {
  int terminal = -1;
  const winsize size{24, 50, 0, 0};
  std::fflush(nullptr);
  const pid_t child = forkpty(&terminal, nullptr, nullptr, &size);
  if (child == 0) {
    forgetJobVariables();
    setenv("TERM", kind, 1);
    action();
    _exit(0);
  }
  std::string written;
  std::array<char, 4096> block{};
  for (ssize_t got = 0; (got = read(terminal, block.data(), block.size())) > 0;) written.append(block.data(), got);
  close(terminal);
  int status = -1;
  waitpid(child, &status, 0);
  EXPECT_EQ(status, 0);
  return written;
}

void showStages() {
  const Progress progress;
  progress.begin("short");
  progress.begin(std::string(60, 'x'));
}

TEST(ProgressLine, FitsTheTerminalAndIsErased) {
  EXPECT_EQ(onTerminal(showStages), kErase + "short" + kErase + std::string(49, 'x') + kErase);
}

TEST(ProgressLine, IsNotDrawnOnADumbTerminalOrFromTheBackground) {
  EXPECT_EQ(onTerminal(showStages, "dumb"), "");
  const auto inBackground = [] {
    if (fork() == 0) {
      setpgid(0, 0);
      showStages();
      _exit(0);
    }
    wait(nullptr);
  };
  EXPECT_EQ(onTerminal(inBackground), "");
}

TEST(ProgressLine, IsDrawnByOneRankAndGoneBeforeTheResult) {
  const auto print = [](const Report&) { std::fputs("result", stderr); };
  const WorkloadFlags small{.hidden = "16", .tokens = "4"};
  const std::string bench =
      onTerminal([&] { static_cast<void>(runBench({.workload = small, .iterations = "3", .warmup = "1"}, print)); });
  const std::string probe = onTerminal([&] { static_cast<void>(runProbe({.workload = small}, print)); });
  EXPECT_EQ(occurrences(bench, "4 tokens: checking"), 1) << bench;
  EXPECT_EQ(occurrences(probe, "round 1: dispatching"), 1) << probe;
  for (const std::string& written : {bench, probe}) EXPECT_TRUE(written.ends_with(kErase + "result")) << written;
}

TEST(ProgressLine, StaysOutOfFiles) {
  const Ended ended = run("probe --tokens 4 --hidden 16", {{"TERM", "xterm"}});
  EXPECT_EQ(ended.exit, 0);
  EXPECT_EQ((ended.err + ended.out).find_first_of("\r\x1b"), std::string::npos);
}

}  // namespace
}  // namespace crossdock::tools
