#include "soak/crew.hpp"

#include <fmt/core.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>

#include <algorithm>
#include <csignal>
#include <cstring>
#include <system_error>

namespace crossdock::test::soak {
namespace {

constexpr double kNapSeconds = 0.002;

std::shared_ptr<Scoreboard> shareScoreboard() {
  void* memory = mmap(nullptr, sizeof(Scoreboard), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  if (memory == MAP_FAILED) throw std::system_error(errno, std::generic_category(), "mmap");
  return {new (memory) Scoreboard(), [](Scoreboard* score) { munmap(score, sizeof *score); }};
}

}  // namespace

Crew::Crew(const std::vector<Round>& rounds, const Rules& rules)
    : rounds_(rounds), rules_(rules), score_(shareScoreboard()) {
  for (int veteran = 0; veteran < kVeterans; ++veteran) {
    veterans_.at(veteran) = start([&] { serveAsVeteran(veteran); });
    seatOf_[veterans_.at(veteran)] = veteran;
  }
}

Crew::~Crew() {
  for (const auto& [pid, seat] : seatOf_) kill(pid, SIGKILL);
  for (const auto& [pid, seat] : seatOf_) waitpid(pid, nullptr, 0);
}

pid_t Crew::start(const std::function<void()>& body) {
  std::fflush(nullptr);
  const pid_t pid = fork();
  if (pid < 0) throw std::system_error(errno, std::generic_category(), "fork");
  if (pid > 0) return pid;
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  try {
    body();
  } catch (const std::exception& error) {
    score_->fail(fmt::format("unexpected error: {}", error.what()));
  }
  std::exit(0);
}

void Crew::serveAsVeteran(int veteran) {
  Scoreboard::Veteran& mine = score_->veterans.at(veteran);
  const Footprint first = Footprint::measure();
  for (;; ++mine.roundsDone) {
    while (score_->roundsBegun == mine.roundsDone) sleepSeconds(kNapSeconds);
    const Round& round = rounds_[score_->round];
    const int seat = round.veteranSeats.at(veteran);
    soak::play(round, seat, rules_, board_, *score_);

    // A thread stays listed for a moment after it has been joined.
    Footprint last;
    static_cast<void>(
        eventually([&] { return (last = Footprint::measure()).threads <= first.threads; }, rules_.patienceSeconds / 4));
    for (const auto& [name, figure, allowance] : kResources) {
      mine.growth.*figure = last.*figure - first.*figure;
      const std::int64_t allowed =
          allowance + (figure == &Footprint::allocatedBytes ? kLibfabricBytesPerExchange * score_->exchanges : 0);
      if (mine.growth.*figure <= allowed) continue;
      score_->fail(
          fmt::format("leak: seat {}: {} grew by {}, and may by {}", seat, name, mine.growth.*figure, allowed));
    }
  }
}

bool Crew::play(std::size_t index) {
  const Round& round = rounds_[index];
  board_.clear();
  for (const int seat : round.cluster.everyone()) {
    const auto* veteran = std::find(round.veteranSeats.begin(), round.veteranSeats.end(), seat);
    const pid_t pid =
        veteran != round.veteranSeats.end() ? veterans_.at(veteran - round.veteranSeats.begin()) : start([&] {
          soak::play(round, seat, rules_, board_, *score_);
          board_.state(seat).finished = true;
        });
    seatOf_[pid] = seat;
    board_.state(seat).pid = pid;
  }
  score_->round = index;
  ++score_->roundsBegun;

  std::int64_t phasesSeen = -1;
  for (double movedAt = now(); !score_->failed && !roundIsOver(); sleepSeconds(kNapSeconds)) {
    reap();
    std::int64_t phases = 0;
    for (const Scoreboard::Pulse& pulse : score_->pulses) phases += pulse.phases;
    if (std::exchange(phasesSeen, phases) != phases) movedAt = now();
    if (now() - movedAt > rules_.patienceSeconds) score_->record(describeHang());
  }
  return !score_->failed;
}

void Crew::reap() {
  int status = 0;
  for (pid_t pid = 0; (pid = waitpid(-1, &status, WNOHANG)) > 0;) {
    const int seat = seatOf_.extract(pid).mapped();
    Board::State& state = board_.state(seat);
    if (WIFSIGNALED(status) && !(state.doomed && WTERMSIG(status) == SIGKILL)) {
      score_->record(fmt::format("crash: seat {}: {}", seat, strsignal(WTERMSIG(status))));
    } else if (WIFEXITED(status) && !(state.finished && WEXITSTATUS(status) == 0)) {
      score_->record(fmt::format("crash: seat {}: it exited with status {}", seat, WEXITSTATUS(status)));
    }
    state.ended = true;
  }
}

bool Crew::roundIsOver() const {
  return seatOf_.size() == kVeterans &&
         std::all_of(score_->veterans.begin(), score_->veterans.end(),
                     [&](const Scoreboard::Veteran& veteran) { return veteran.roundsDone == score_->roundsBegun; });
}

std::string Crew::describeHang() const {
  std::string text = fmt::format("hang: no rank has changed phase for {:g} s", rules_.patienceSeconds);
  for (const auto& [pid, seat] : seatOf_) {
    const Scoreboard::Pulse& pulse = score_->pulses.at(seat);
    text += fmt::format("\n  seat {} last entered {}, phase {}", seat, nameOf(pulse.kind), nameOf(pulse.phase));
  }
  return text;
}

}  // namespace crossdock::test::soak
