// Runs a seeded mix of calls, delays, kills and shrinks, and checks every result. See docs/development.md.

#include <fmt/core.h>
#include <getopt.h>
#include <malloc.h>

#include <algorithm>
#include <charconv>
#include <cstring>
#include <optional>

#include "common/progress.hpp"
#include "soak/crew.hpp"

namespace crossdock::test::soak {
namespace {

constexpr const char* kUsage = R"(Usage: crossdock_soak [OPTION...]
  --seed N       decides every round (1)
  --calls N      collective calls in all (1000000)
  --kills N      (200)
  --round N      play only that round, to replay a failure
  --patience S   whole seconds without progress that count as a hang (120)
  --verbose      describe each round, with its time
  --plant FAULT  commit a fault on purpose: bit, hang, crash, descriptor, thread, mapping, memory, lease or route
)";

constexpr std::array<std::string_view, 10> kPlants{"none",   "bit",     "hang",   "crash", "descriptor",
                                                   "thread", "mapping", "memory", "lease", "route"};

struct Options {
  std::int64_t seed = 1;
  std::int64_t calls = 1'000'000;
  std::int64_t kills = 200;
  std::optional<std::size_t> round;
  bool verbose = false;
  Rules rules;
};

[[noreturn]] void refuse(const std::string& problem) {
  fmt::print(stderr, "{}{}", problem.empty() ? "" : problem + '\n', kUsage);
  std::exit(64);
}

std::int64_t numberOf(const char* name, std::int64_t least, std::int64_t most) {
  std::int64_t number = 0;
  const char* end = optarg + std::strlen(optarg);
  const auto [stop, failure] = std::from_chars(optarg, end, number);
  if (failure == std::errc() && stop == end && number >= least && number <= most) return number;
  refuse(fmt::format("--{} is \"{}\"; give a whole number from {} to {}", name, optarg, least, most));
}

Options readOptions(int argc, char** argv) {
  constexpr option kOptions[]{{"seed", 1, nullptr, 's'},     {"calls", 1, nullptr, 'c'},   {"kills", 1, nullptr, 'k'},
                              {"round", 1, nullptr, 'r'},    {"plant", 1, nullptr, 'f'},   {"help", 0, nullptr, 'h'},
                              {"patience", 1, nullptr, 'p'}, {"verbose", 0, nullptr, 'v'}, {}};
  Options options;
  for (int letter = 0; (letter = getopt_long(argc, argv, "", kOptions, nullptr)) != -1;) {
    if (letter == 's') options.seed = numberOf("seed", 0, INT64_MAX);
    if (letter == 'c') options.calls = numberOf("calls", 1, 1'000'000'000);
    if (letter == 'k') options.kills = numberOf("kills", 0, 1'000'000);
    if (letter == 'r') options.round = numberOf("round", 0, INT32_MAX);
    if (letter == 'p') options.rules.patienceSeconds = static_cast<double>(numberOf("patience", 1, 86'400));
    if (letter == 'v') options.verbose = true;
    if (letter == 'h') std::exit(std::fputs(kUsage, stdout) < 0);
    if (letter == '?') refuse("");
    if (letter != 'f') continue;
    const auto* plant = std::find(kPlants.begin(), kPlants.end(), optarg);
    if (plant == kPlants.end()) refuse(fmt::format("there is no fault \"{}\" to plant", optarg));
    options.rules.plant = static_cast<Plant>(plant - kPlants.begin());
  }
  if (optind < argc) refuse(fmt::format("\"{}\" is not an option", argv[optind]));
  return options;
}

void printTotals(const Scoreboard& score, double seconds) {
  const auto row = [](std::string_view name, const std::string& value) { fmt::print("  {:<26}{}\n", name, value); };
  row("calls checked",
      fmt::format("{} ({} on one node, {} over TCP, {} over the chaos fabric)", score.calls(),
                  score.callsByWire[0].load(), score.callsByWire[1].load(), score.callsByWire[2].load()));
  row("more, awaiting deaths", std::to_string(score.callsAmongDeaths));
  row("kills", fmt::format("{} ({} under masked calls)", score.kills.load(), score.maskedKills.load()));
  row("slowest notice of one", fmt::format("{:.2f} s", score.slowestNotice.load()));
  row("exchanges", fmt::format("{} ({} by shrinking) in {} rounds", score.exchanges.load(), score.shrinks.load(),
                               score.roundsBegun.load()));
  for (const Resource& resource : kResources) {
    const auto growth = [&](int veteran) { return score.veterans.at(veteran).growth.*resource.figure; };
    row(fmt::format("growth in {}", resource.name), std::to_string(std::max(growth(0), growth(1))));
  }
  row("time", fmt::format("{:.0f} s", seconds));
}

bool run(const Options& options, const char* program) {
  const std::vector<Round> rounds = drawRounds(options.seed, options.calls, static_cast<int>(options.kills));
  if (options.round >= rounds.size()) refuse(fmt::format("this soak has rounds 0 to {}", rounds.size() - 1));
  const std::string command =
      fmt::format("{} --seed {} --calls {} --kills {}", program, options.seed, options.calls, options.kills);
  fmt::print("{}\n", command);

  forgetUserSettings();
  if (!options.round || rounds[*options.round].wire == Wire::kTcp) preloadLibfabric();
  Crew crew(rounds, options.rules);
  tools::Progress progress;
  const double begun = now();
  const std::size_t end = options.round ? *options.round + 1 : rounds.size();
  for (std::size_t index = options.round.value_or(0); index < end; ++index) {
    const double start = now();
    progress.begin(fmt::format("round {} of {}: {} calls, {} kills", index, rounds.size(), crew.score().calls(),
                               crew.score().kills.load()));
    const bool passed = crew.play(index);
    if (options.verbose || !passed || index + 1 == end) progress.begin("");
    if (options.verbose) fmt::print("round {}, {:.2f} s: {}\n", index, now() - start, describe(rounds[index]));
    if (passed) continue;
    printTotals(crew.score(), now() - begun);
    fmt::print("FAIL: {}\nin round {}: {}\nTo replay it: {} --round {}\n", crew.score().failure.data(), index,
               describe(rounds[index]), command, index);
    return false;
  }
  printTotals(crew.score(), now() - begun);
  fmt::print("PASS: no wrong bit, hang or leak\n");
  return true;
}

}  // namespace
}  // namespace crossdock::test::soak

int main(int argc, char** argv) try {
  mallopt(M_ARENA_MAX, 1);  // The free top of a thread's own arena cannot be trimmed, and would pass for a leak.
  return crossdock::test::soak::run(crossdock::test::soak::readOptions(argc, argv), argv[0]) ? 0 : 1;
} catch (const std::exception& error) {
  std::fprintf(stderr, "The soak could not run: %s\n", error.what());
  return 4;
}
