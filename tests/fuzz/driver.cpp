// Runs fuzz targets without libFuzzer: on their seeds, on the inputs in findings/, and on seeded mutations.
// Usage: crossdock_fuzz [TARGET [RUNS [SEED]]]

#include <fcntl.h>
#include <sys/resource.h>
#include <unistd.h>

#include <array>
#include <csignal>
#include <cstdio>
#include <cstring>
#include <ctime>
#include <filesystem>
#include <fstream>
#include <random>

#include "fuzz/target.hpp"
#include "support/footprint.hpp"

namespace crossdock::fuzz {
namespace {

constexpr unsigned kHangSeconds = 60;
constexpr rlim_t kMostMemory = rlim_t{2} << 30;

constexpr std::array<std::int64_t, 12> kEdges{0,     1,     -1,        -2,        255,       256,
                                              65535, 65536, INT32_MAX, INT32_MIN, INT64_MAX, INT64_MIN};
constexpr std::array kNumerals{"0",     "-1",  "65536", "2147483647", "2147483648", "9223372036854775807",
                               "1e999", "0.5", "nan",   "null",       "0x10",       "-9223372036854775808"};
constexpr std::string_view kMarks = "{}[]()\"'`:,;|#$&*=~-+./\\\n\r\t \xff";

void mutate(std::string& input, const std::string& other, std::mt19937_64& random) {
  const auto below = [&](std::size_t limit) { return static_cast<std::size_t>(random() % limit); };
  if (input.empty()) input = other;
  const std::size_t at = below(input.size());
  const std::size_t count = 1 + below(16);
  switch (below(10)) {
    case 0:
      input.erase(at, count);
      break;
    case 1:
      input.insert(at, other, below(other.size()), count);
      break;
    case 2:
      input.resize(at);
      break;
    case 3:
      std::memcpy(&input[at], &kEdges[below(kEdges.size())], std::min(input.size() - at, std::size_t{4} << count % 2));
      break;
    case 4:
      input[at] = static_cast<char>(input[at] + (count % 2 == 0 ? 1 : -1));
      break;
    case 5:
      input.replace(at, count % 2, 1, kMarks[below(kMarks.size())]);
      break;
    case 6:
    case 7: {
      const std::size_t digit = std::min(input.find_first_of("0123456789", at), input.size());
      input.replace(digit, input.find_first_not_of("0123456789", digit) - digit, kNumerals[below(kNumerals.size())]);
      break;
    }
    default:
      input[at] = static_cast<char>(input[at] ^ 1 << count % 8);
  }
}

std::string currentInput;

void saveInputAndDie(int signal) {
  constexpr std::string_view kNote = "\nThe input is in the file fuzz-failure. Add it to tests/fuzz/findings/TARGET.\n";
  const int file = open("fuzz-failure", O_WRONLY | O_CREAT | O_TRUNC, 0644);
  if (write(file, currentInput.data(), currentInput.size()) >= 0) {
    static_cast<void>(write(STDERR_FILENO, kNote.data(), kNote.size()) >= 0);
  }
  std::signal(signal, SIG_DFL);
  std::raise(signal);
}

bool feedWatched(const Target& target, std::string input) {
  currentInput = std::move(input);
  alarm(kHangSeconds);
  return feed(target, currentInput);
}

void run(const Target& target, long runs, unsigned long seed) {
  std::printf("%-18s", std::string(target.name).c_str());
  std::fflush(stdout);
  const std::clock_t start = std::clock();
  const Inputs& seeds = target.seeds;
  for (const std::string& input : seeds) check(feedWatched(target, input), "every seed is accepted");

  int findings = 0;
  std::error_code none;
  for (const auto& entry :
       std::filesystem::directory_iterator(CROSSDOCK_FINDINGS "/" + std::string(target.name), none)) {
    std::ifstream file(entry.path(), std::ios::binary);
    feedWatched(target, {std::istreambuf_iterator<char>(file), {}});
    ++findings;
  }

  std::mt19937_64 random(seed);
  long accepted = 0;
  for (long done = 0; done < runs; ++done) {
    std::string input = seeds[done % seeds.size()];
    for (auto left = 1 + random() % 3; left > 0; --left) mutate(input, seeds[random() % seeds.size()], random);
    accepted += feedWatched(target, std::move(input)) ? 1 : 0;
  }
  std::printf("%ld runs, %ld accepted, %d earlier findings, %.2f s of CPU\n", runs, accepted, findings,
              static_cast<double>(std::clock() - start) / CLOCKS_PER_SEC);
  // A run that refuses all of them, or none, tests little.
  check(runs < target.runs || (accepted > 0 && accepted < runs), "some mutations are accepted and some are refused");
}

}  // namespace
}  // namespace crossdock::fuzz

int main(int argc, char** argv) {
  using namespace crossdock::fuzz;
  for (const int signal : {SIGABRT, SIGALRM, SIGFPE}) std::signal(signal, saveInputAndDie);
  if (!crossdock::test::kSanitized) {
    for (const int signal : {SIGSEGV, SIGBUS}) std::signal(signal, saveInputAndDie);
    const rlimit memory{kMostMemory, kMostMemory};
    setrlimit(RLIMIT_DATA, &memory);
  }
  for (const Target& target : argc > 1 ? Targets{findTarget(argv[1])} : allTargets()) {
    run(target, argc > 2 ? std::strtol(argv[2], nullptr, 10) : target.runs,
        argc > 3 ? std::strtoul(argv[3], nullptr, 10) : 1);
  }
}
