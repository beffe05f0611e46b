// Runs a fuzz target without libFuzzer, on seeded mutations of its valid inputs.
// Usage: TARGET [RUNS [SEED]], or TARGET --corpus DIR to write those inputs out for libFuzzer.

#include <array>
#include <cstring>
#include <fstream>
#include <random>
#include <string_view>

#include "fuzz/target.hpp"

namespace crossdock::fuzz {
namespace {

constexpr std::array<std::int64_t, 12> kEdges{0,     1,     -1,        -2,        255,       256,
                                              65535, 65536, INT32_MAX, INT32_MIN, INT64_MAX, INT64_MIN};

void mutate(std::string& input, const std::string& other, std::mt19937_64& random) {
  const auto below = [&](std::size_t limit) { return static_cast<std::size_t>(random() % limit); };
  if (input.empty()) input = other;
  const std::size_t at = below(input.size());
  const std::size_t count = 1 + below(16);
  switch (below(8)) {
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
    case 4:
      std::memcpy(&input[at], &kEdges[below(kEdges.size())], std::min(input.size() - at, std::size_t{4} << count % 2));
      break;
    case 5:
      input[at] = static_cast<char>(input[at] + (count % 2 == 0 ? 1 : -1));
      break;
    default:
      input[at] = static_cast<char>(input[at] ^ 1 << count % 8);
  }
}

/// Whether the input was accepted. It is copied to a block of its own size, so that ASan sees any read beyond it.
bool feed(const std::string& input) {
  const std::vector<std::uint8_t> exact(input.begin(), input.end());
  const std::size_t before = refusals;
  LLVMFuzzerTestOneInput(exact.data(), exact.size());
  return refusals == before;
}

void run(unsigned long runs, unsigned long seed) {
  const std::vector<std::string> valid = seeds();
  for (const std::string& input : valid) check(feed(input), "every seed is accepted");

  std::mt19937_64 random(seed);
  unsigned long accepted = 0;
  for (unsigned long done = 0; done < runs; ++done) {
    std::string input = valid[done % valid.size()];
    for (auto left = 1 + random() % 3; left > 0; --left) mutate(input, valid[random() % valid.size()], random);
    accepted += feed(input);
  }
  std::printf("%lu runs from seed %lu, of which %lu were accepted\n", runs, seed, accepted);
  check(accepted > 0 && accepted < runs, "some mutations are accepted and some are refused");
}

}  // namespace
}  // namespace crossdock::fuzz

int main(int argc, char** argv) {
  if (argc == 3 && std::string_view(argv[1]) == "--corpus") {
    int number = 0;
    for (const std::string& input : crossdock::fuzz::seeds()) {
      std::ofstream file(std::string(argv[2]) + "/seed-" + std::to_string(number++), std::ios::binary);
      crossdock::fuzz::check(static_cast<bool>(file << input << std::flush), "the corpus folder can be written");
    }
    return 0;
  }
  crossdock::fuzz::run(argc > 1 ? std::strtoul(argv[1], nullptr, 10) : 50000,
                       argc > 2 ? std::strtoul(argv[2], nullptr, 10) : 1);
}
